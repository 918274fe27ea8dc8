#include "components/vmm_alloc/paging/transfer/registry.h"

namespace mmgp::paging {
namespace {

constexpr std::size_t kMostSitesWithALine = 1024;

}  // namespace

Registry::Guard::Guard(Registry& registry, bool may_tell) : registry_(registry), may_tell_(may_tell) {
  registry_.mutex_.lock();
}

Registry::Guard::~Guard() {
  const auto released = std::exchange(registry_.to_release_, {});
  const auto notices = may_tell_ ? std::exchange(registry_.notices_, {}) : std::vector<Pending>();
  registry_.mutex_.unlock();
  for (const Pending& each : notices) registry_.allocator_.tell(each.notice, each.device, each.size);
}

void Registry::connect(const Framework& framework, std::function<std::string()> line_of_caller) {
  framework_ = framework;
  line_of_caller_ = std::move(line_of_caller);
}

Storage* Registry::find(const void* key) const {
  const auto found = by_key_.find(key);
  return found == by_key_.end() ? nullptr : found->second.get();
}

Storage* Registry::find_at(Address address) const {
  const auto found = by_address_.find(address);
  return found == by_address_.end() ? nullptr : found->second.get();
}

std::vector<std::shared_ptr<Storage>> Registry::all_on(int device) const {
  std::vector<std::shared_ptr<Storage>> all;
  for (const auto& [address, storage] : by_address_) {
    if (storage->home.device == device) all.push_back(storage);
  }
  std::sort(all.begin(), all.end(), [](const auto& one, const auto& other) { return one->serial < other->serial; });
  return all;
}

Storage& Registry::add(const void* key, std::shared_ptr<void> owner, Address block, Bytes size, StreamRef home) {
  const auto storage = std::make_shared<Storage>();
  storage->serial = ++last_serial_;
  storage->size = size;
  storage->key = key;
  storage->owner = std::move(owner);
  storage->home = home;
  storage->block = block;
  by_address_[block] = by_key_[key] = storage;
  return *storage;
}

void Registry::remove(Storage& storage) {
  if (storage.fixed_by) {
    --sites_[*storage.fixed_by].storages;
    sites_[*storage.fixed_by].bytes -= storage.size;
  }
  storage.is_dead = true;
  to_release_.push_back(std::move(storage.owner));
  by_key_.erase(storage.key);
  by_address_.erase(storage.address());
}

bool Registry::retain(Storage& storage) {
  std::shared_ptr<void> owner = storage.owner;
  mutex_.unlock();
  const bool is_alive = framework_.retain(owner.get()) != 0;
  mutex_.lock();
  if (is_alive) {
    void* handle = owner.get();
    owner = {handle, [kept = owner, release = framework_.release](void* each) { release(each); }};
  }
  to_release_.push_back(std::move(owner));
  return is_alive && !storage.is_dead;
}

bool Registry::point(Storage& storage, bool to_twin) {
  const Address from = storage.address();
  const Address to = to_twin && storage.twin ? storage.twin->on_device : storage.block;
  if (!framework_.point(storage.owner.get(), raw(to), storage.operators == 0 && !storage.fixed_by)) return false;
  storage.points_to_twin = to_twin;
  if (from == to) return true;
  auto entry = by_address_.extract(from);
  entry.key() = to;
  by_address_.insert(std::move(entry));
  storage.has_moved = true;
  return true;
}

void Registry::note_fixed(Storage& storage, const char* reason, bool is_now) {
  const int device = storage.home.device;
  std::string line = is_now && line_of_caller_ ? line_of_caller_() : "";
  if (sites_.size() >= kMostSitesWithALine && site_numbers_.count({device, reason, line}) == 0) line.clear();
  const auto [entry, is_new] = site_numbers_.try_emplace({device, reason, line}, sites_.size());
  if (is_new) {
    sites_.push_back({device, reason, std::move(line)});
    tell_later(Notice::kFixed, device, storage.size);
  }
  storage.fixed_by = entry->second;
  ++sites_[entry->second].storages;
  sites_[entry->second].bytes += storage.size;
}

}  // namespace mmgp::paging
