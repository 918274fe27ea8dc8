#include "components/vmm_alloc/core/shortage_text.h"

#include <cstdio>

namespace mmgp {
namespace {

std::string in_words(Bytes bytes) {
  if (bytes < KiB) return std::to_string(bytes) + " bytes";
  const Bytes unit = bytes < MiB ? KiB : bytes < GiB ? MiB : GiB;
  const char* name = bytes < MiB ? "KiB" : bytes < GiB ? "MiB" : "GiB";
  std::array<char, 48> text{};
  std::snprintf(text.data(), text.size(), "%.2f %s", static_cast<double>(bytes) / static_cast<double>(unit), name);
  return text.data();
}

}  // namespace

std::string shortage_text(Bytes size, const Resources& resources, const Room& room, const Counters& counters) {
  std::string text = "CUDA out of memory. Tried to allocate " + in_words(size) + ". GPU " +
                     std::to_string(resources.device()) + " has a total capacity of " + in_words(resources.total()) +
                     " of which " + in_words(resources.driver_free()) + " is free. ";
  if (room.limit() != Room::kUnlimited) text += "This process is limited to " + in_words(room.limit()) + ". ";
  return text + "mmgp holds " + in_words(resources.reserved()) + ": tensors use " +
         in_words(counters.active_bytes.all.current) + ", and " + in_words(counters.stranded_bytes.all.current) +
         " is free but lies in pages that are partly in use.";
}

}  // namespace mmgp
