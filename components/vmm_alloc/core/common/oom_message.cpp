#include "components/vmm_alloc/core/common/oom_message.h"

#include <cstdio>

#include "components/vmm_alloc/core/common/policy.h"

namespace mmgp {
namespace {

constexpr Bytes kMostOverhead = 2 * GiB;  // What a process usually holds besides its tensors.

std::string others_text(const Shortage& it) {
  const Bytes outside = excess(it.total, it.free + it.reserved);
  // NVML may hide other containers' processes.
  if (!it.others || it.others->bytes + kMostOverhead < outside) {
    return in_words(outside) + " is held by other processes, and by CUDA and libraries in this one. ";
  }
  const char* who = it.others->includes_this_one ? "All processes, this one included," : "Other processes";
  return std::string(who) + " hold " + in_words(it.others->bytes) + ". ";
}

// Returns what would give the request its VRAM, or null.
const char* way_to_more_vram(const Shortage& it) {
  if (it.limit && it.reserved + it.request > *it.limit && it.request <= it.free) return "raise the VRAM limit";
  const Bytes others =
      it.others ? excess(it.others->bytes, it.others->includes_this_one ? it.reserved + kMostOverhead : 0) : 0;
  if (others > 0 && it.request <= it.free + others && (!it.limit || it.reserved + it.request <= *it.limit)) {
    return "stop the other processes on this GPU";
  }
  return nullptr;
}

std::string advice(const Shortage& it) {
  const char* spill = "mmgp.install(spill=True) or `mmgp run --spill`, which keeps idle tensors in RAM";
  if (const char* way = way_to_more_vram(it)) return it.spill_would_help ? std::string(way) + ", or " + spill : way;
  return it.spill_would_help ? spill : "a smaller batch, or free tensors that are no longer needed";
}

}  // namespace

std::string in_words(Bytes bytes) {
  if (bytes < KiB) return std::to_string(bytes) + " bytes";
  const Bytes unit = bytes < MiB ? KiB : bytes < GiB ? MiB : GiB;
  const char* name = bytes < MiB ? "KiB" : bytes < GiB ? "MiB" : "GiB";
  std::array<char, 48> text{};
  std::snprintf(text.data(), text.size(), "%.2f %s", static_cast<double>(bytes) / static_cast<double>(unit), name);
  return text.data();
}

std::string oom_message(const Shortage& it) {
  if (it.request >= kLargestRequest) return "CUDA out of memory. Tried to allocate more than 1EB memory.";
  std::string text = "CUDA out of memory. Tried to allocate " + in_words(it.request) + ". GPU " +
                     std::to_string(it.device) + " has a total capacity of " + in_words(it.total) + " of which " +
                     in_words(it.free) + " is free. ";
  if (it.limit) text += "This process is limited to " + in_words(*it.limit) + ". ";
  text += "mmgp holds " + in_words(it.reserved) + ": tensors use " + in_words(it.live) + ", of which " +
          in_words(it.spilled) + " is spilled to RAM, and " + in_words(it.stranded) +
          " is free but lies in pages that are partly in use. " + others_text(it);
  if (it.asleep > 0) text += "Sleeping regions have " + in_words(it.asleep) + " of the tensors. ";
  if (!it.refusal.empty()) text += "It cannot spill: " + it.refusal + ". ";
  if (!it.holders.empty()) text += it.holders + " ";
  return text + "Try next: " + advice(it) + ".";
}

}  // namespace mmgp
