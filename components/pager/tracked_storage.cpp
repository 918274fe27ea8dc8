#include "components/pager/tracked_storage.h"

#include <ATen/record_function.h>

#include "components/pager/addresses.h"

// PyTorch has one hook on the taking of a mutable address. It came as a special case for copy-on-write storages.
#if __has_include(<c10/core/StorageMaterializer.h>)
#define MMGP_HAS_MATERIALIZERS 1
#else
#define MMGP_HAS_MATERIALIZERS 0
#include <c10/core/impl/COWDeleter.h>
#endif

namespace mmgp::pager {
namespace {

void free_tracked(void* address) {
  std::uint64_t block = 0;
  mmgp_bury(session.core, reinterpret_cast<std::uintptr_t>(address), &block);
  if (block != 0) session.block_deleter(reinterpret_cast<void*>(block));
}

// Changes the storage's DataPtr without running the old one's deleter.
void overwrite(c10::StorageImpl& storage, void* address, void* context, c10::DeleterFnPtr deleter) {
  const c10::Device device = storage.device();
  storage._mutable_data_ptr_no_checks().release_context();
  storage.set_data_ptr_noswap({address, context, deleter, device});
}

bool is_plainly_at(c10::StorageImpl& storage, const void* address, c10::DeleterFnPtr deleter) {
  const c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  return pointer.get() == address && pointer.get_context() == address && pointer.get_deleter() == deleter;
}

#if MMGP_HAS_MATERIALIZERS
// PyTorch calls back before it hands out the address.
class Tripwire {
 public:
  static bool can_be_laid(const c10::StorageImpl& storage) { return !storage.has_materializer(); }

  bool move(c10::StorageImpl& storage, void* from, void* to, bool is_watched) {
    if (!is_plainly_at(storage, from, &free_tracked)) return false;
    storage.clear_materializer();
    if (to != from) overwrite(storage, to, to, &free_tracked);
    if (is_watched) storage.set_materializer([](c10::StorageImpl* taken) { note_native_caller(*taken); });
    return true;
  }
};
#else
// A watched storage is copy-on-write, with no other owner. Taking its address copies nothing, but makes it an ordinary
// storage again, which shows afterwards. A second owner would make PyTorch call back, but would also hide its death.
class Tripwire {
 public:
  static bool can_be_laid(const c10::StorageImpl& /*storage*/) { return true; }

  Tripwire() = default;
  ~Tripwire() {
    if (!is_laid_) discard_context();
  }
  Tripwire(const Tripwire&) = delete;
  Tripwire& operator=(const Tripwire&) = delete;

  bool move(c10::StorageImpl& storage, void* from, void* to, bool is_watched) {
    const c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
    if (is_laid_ ? pointer.get_context() != context_ || pointer.get_deleter() != &c10::impl::cow::cow_deleter
                 : !is_plainly_at(storage, from, &free_tracked)) {
      return false;
    }
    overwrite(storage, to, to, &free_tracked);
    if (to != from) discard_context();
    is_laid_ = is_watched;
    if (!is_watched) return true;
    if (!context_) context_ = new c10::impl::cow::COWDeleterContext({to, &free_tracked});
    overwrite(storage, to, context_, &c10::impl::cow::cow_deleter);
    return true;
  }

 private:
  void discard_context() {
    if (!context_) return;
    auto last = std::exchange(context_, nullptr)->decrement_refcount();
    if (auto* data = std::get_if<c10::impl::cow::COWDeleterContext::LastReference>(&last)) {
      static_cast<void>(data->release());  // NOLINT(bugprone-unused-return-value): the storage still has the bytes.
    }
  }

  c10::impl::cow::COWDeleterContext* context_ = nullptr;  // While the wire is laid, the storage owns this.
  bool is_laid_ = false;
};
#endif

struct TrackedStorage {
  c10::StorageImpl* storage;
  c10::weak_intrusive_ptr<c10::StorageImpl> weak;
  void* address;
  Tripwire tripwire;
};

TrackedStorage& tracked(void* owner) { return *static_cast<TrackedStorage*>(owner); }

std::uint64_t address_of(void* key) {
  return reinterpret_cast<std::uintptr_t>(static_cast<c10::StorageImpl*>(key)->_mutable_data_ptr_no_checks().get());
}

void* track(void* key, std::uint64_t size) {
  auto* storage = static_cast<c10::StorageImpl*>(key);
  void* address = storage->_mutable_data_ptr_no_checks().get();
  if (!is_plainly_at(*storage, address, session.block_deleter) || storage->nbytes() > size ||
      !Tripwire::can_be_laid(*storage)) {
    return nullptr;
  }
  // The strong reference is only borrowed, since a real one could take the GIL.
  auto borrowed = c10::intrusive_ptr<c10::StorageImpl>::reclaim(storage);
  auto* owner = new (std::nothrow) TrackedStorage{storage, c10::weak_intrusive_ptr(borrowed), address, {}};
  borrowed.release();
  if (owner) overwrite(*storage, address, address, &free_tracked);
  return owner;
}

std::int32_t point(void* owner, std::uint64_t address, std::int32_t is_watched) {
  TrackedStorage& it = tracked(owner);
  void* to = reinterpret_cast<void*>(address);
  if (!it.tripwire.move(*it.storage, it.address, to, is_watched != 0)) return 0;
  it.address = to;
  return 1;
}

}  // namespace

const mmgp_framework& framework() {
  static constexpr mmgp_framework kFunctions{
      &address_of,
      &track,
      &point,
      [](void* owner) -> std::int32_t { return tracked(owner).weak.lock().release() ? 1 : 0; },
      [](void* owner) { c10::intrusive_ptr<c10::StorageImpl>::reclaim(tracked(owner).storage); },
      [](void* owner) { delete &tracked(owner); },
      []() -> std::int32_t {
        return at::isRecordFunctionEnabled() && Announcer::of_this_thread().is_complete() ? 1 : 0;
      },
  };
  return kFunctions;
}

}  // namespace mmgp::pager
