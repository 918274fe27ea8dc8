#include "components/vmm_alloc/ledger/origins.h"

#include <algorithm>
#include <array>

namespace mmgp {
namespace {

constexpr int kMostFramesRead = 512;
constexpr std::size_t kMostFramesKept = 96;

std::atomic<std::uint32_t> present_epoch{0};

// Returns the epoch in which a module at this address last died. Addresses may share an entry, which only causes an
// origin to be recorded again.
std::atomic<std::uint32_t>& last_death(std::uint64_t module) {
  static std::array<std::atomic<std::uint32_t>, 1 << 16> epochs;
  return epochs[python::mix(0, module) % epochs.size()];
}

}  // namespace

std::uint32_t Origins::note_deaths(const std::uint64_t* modules, std::size_t count) {
  const std::uint32_t epoch = ++present_epoch;
  for (std::size_t index = 0; index < count; ++index) last_death(modules[index]) = epoch;
  return epoch;
}

std::uint64_t Origins::key_of_caller() {
  std::uint64_t key = python::mix(0, tag);
  const python::Layout* known = layout.load(std::memory_order_acquire);
  if (!known) return key;
  python::Walk walk(*known);
  python::Frame frame{};
  for (int depth = 0; depth < kMostFramesRead && walk.next(&frame); ++depth) {
    key = python::mix(key, walk.fingerprint(frame));
    if (!frame.module) continue;
    const std::uint64_t module = python::number(frame.module);
    key = python::mix(python::mix(key, module + python::number(python::type_of(frame.module))), last_death(module));
  }
  return key;
}

std::string Origins::line_of_caller(const std::vector<std::string>& outside) {
  const python::Layout* known = layout.load(std::memory_order_acquire);
  if (!known) return {};
  python::Walk walk(*known);
  python::Frame frame{};
  for (int depth = 0; depth < kMostFramesRead && walk.next(&frame); ++depth) {
    const std::string file = walk.file_of(frame);
    const auto holds_file = [&](const std::string& folder) { return file.rfind(folder, 0) == 0; };
    if (walk.line_of(frame) > 0 && std::none_of(outside.begin(), outside.end(), holds_file)) {
      return file + ':' + std::to_string(walk.line_of(frame));
    }
  }
  return {};
}

OriginId Origins::find_or_add(std::uint64_t key) {
  auto& [recent_key, recent_id] = recent_[key % recent_.size()];
  if (recent_key == key && recent_id != kOverflow) return recent_id;
  if (const auto found = by_key_.find(key); found != by_key_.end()) return recent_key = key, recent_id = found->second;
  if (origins_.size() == kCapacity) return kOverflow;
  origins_.push_back(of_caller());
  return by_key_[key] = static_cast<OriginId>(origins_.size() - 1);
}

std::string Origins::describe(OriginId id) const {
  const Origin& origin = origins_.at(id);
  std::string fields = std::to_string(origin.tag) + '\0' + std::to_string(origin.epoch) + '\0';
  for (const Module& module : {origin.inner, origin.outer}) {
    fields += std::to_string(module.address) + '\0' + std::to_string(module.type) + '\0' + texts_[module.name] + '\0';
  }
  for (const std::uint32_t frame : origin.frames) fields += texts_[frame] + '\0';
  return fields;
}

Origins::Origin Origins::of_caller() {
  Origin origin;
  origin.tag = tag;
  origin.epoch = present_epoch;
  const python::Layout* known = layout.load(std::memory_order_acquire);
  if (!known) return origin;
  const auto text_for = [&](std::uint64_t key, const auto& make) {
    const auto found = known_texts_.find(key);
    return found != known_texts_.end() ? found->second : known_texts_[key] = keep(make());
  };
  python::Walk walk(*known);
  python::Frame frame{};
  for (int depth = 0; depth < kMostFramesRead && walk.next(&frame); ++depth) {
    if (origin.frames.size() < kMostFramesKept && walk.line_of(frame) > 0) {  // The interpreter's shims have no line.
      origin.frames.push_back(text_for(walk.fingerprint(frame), [&] {
        return walk.file_of(frame) + '\0' + walk.name_of(frame) + '\0' + std::to_string(walk.line_of(frame));
      }));
    }
    if (!frame.module) continue;
    const python::Object type = python::type_of(frame.module);
    const std::string name = python::name_of_type(type);
    origin.outer = {python::number(frame.module), python::number(type),
                    text_for(std::hash<std::string>{}(name), [&] { return std::string(name); })};
    if (origin.inner.address == 0) origin.inner = origin.outer;
  }
  return origin;
}

std::uint32_t Origins::keep(std::string text) {
  texts_.push_back(std::move(text));
  return static_cast<std::uint32_t>(texts_.size() - 1);
}

}  // namespace mmgp
