#include "components/pager/addresses.h"

#include <c10/core/TensorImpl.h>

#include <array>
#include <cstring>
#include <unordered_map>

#include "components/base/mutex.h"

namespace mmgp::pager {
namespace {

constexpr std::uint32_t kAddressKey = 1;
constexpr int kTakesNoArgument = 4;  // These two are CPython's METH_NOARGS and METH_O.
constexpr int kTakesOneArgument = 8;

// This is PyMethodDef, which is a part of CPython's stable ABI.
struct MethodDefinition {
  const char* name;
  void* (*function)(void* self, void* argument);
  int flags;
  const char* doc;
};

struct {
  void* (*call)(void* callable, ...);
  void* (*globals)();
  int (*has_gil)();
  std::int32_t (*claim_of_caller)(std::int32_t is_native);
  std::int64_t tensor_offset, storage_offset;
} python;
static_assert(sizeof python == sizeof(mmgp_interpreter));
std::array<void*, 4> originals;

// The claims of modules, by their globals.
class KnownClaims {
 public:
  // The caller holds the GIL.
  mmgp_claim of_caller(bool is_native) {
    const void* globals = python.globals();
    Lock lock(mutex_);
    if (const auto found = claims_.find(globals); found != claims_.end()) return found->second;
    lock.unlock();
    const std::int32_t answer = python.claim_of_caller(is_native ? 1 : 0);
    const std::int32_t number = answer & ~MMGP_CLAIM_OF_THE_MODULE;
    // A Python function that fails returns anything.
    if (number <= MMGP_CLAIM_NONE || number > MMGP_CLAIM_FOR_GOOD) return MMGP_CLAIM_FOR_GOOD;
    lock.lock();
    if (answer != number) claims_[globals] = static_cast<mmgp_claim>(number);
    return static_cast<mmgp_claim>(number);
  }

 private:
  Mutex mutex_;
  std::unordered_map<const void*, mmgp_claim> claims_ MMGP_GUARDED_BY(mutex_);
};

mmgp_claim claim_of_caller(bool is_native) {
  static auto* const known = new KnownClaims;
  return known->of_caller(is_native);
}

bool could_move(c10::StorageImpl& storage) {
  std::int32_t answer = 0;
  return is_on_gpu(storage) && storage.nbytes() >= session.smallest &&
         mmgp_could_move(session.core, &storage, &answer) == MMGP_OK && answer != 0;
}

Announcer& announce(c10::StorageImpl& storage, mmgp_claim claim, const char* reason) {
  Announcer& announcer = Announcer::of_this_thread();
  announcer.enter(kAddressKey, MMGP_TAKES_ADDRESS);
  // An operator outlasts a launch that is made inside it.
  if (claim == MMGP_CLAIM_BRIEF && !announcer.is_outermost()) claim = MMGP_CLAIM_NONE;
  announcer.add(storage, announcer.next_slots(), MMGP_OPERAND_WRITES);
  announcer.send(claim, reason);
  return announcer;
}

template <class Impl>
Impl* impl_in(void* object, std::int64_t offset) {
  Impl* impl = nullptr;
  std::memcpy(static_cast<void*>(&impl), static_cast<const char*>(object) + offset, sizeof(void*));
  return impl;
}

c10::StorageImpl* storage_in(void* self, mmgp_method method) {
  if (method >= MMGP_STORAGE_DATA_PTR) return impl_in<c10::StorageImpl>(self, python.storage_offset);
  const auto* tensor = impl_in<c10::TensorImpl>(self, python.tensor_offset);
  return tensor ? tensor->unsafe_storage().unsafeGetStorageImpl() : nullptr;
}

template <mmgp_method kMethod>
void* announce_and_call(void* self, void* argument) noexcept {
  c10::StorageImpl* storage = session.is_active ? storage_in(self, kMethod) : nullptr;
  if (!storage || !is_on_gpu(*storage)) return python.call(originals[kMethod], self, argument, nullptr);
  const bool needs_a_claim = kMethod != MMGP_STORAGE_RESIZE && could_move(*storage);
  Announcer& announcer =
      announce(*storage, needs_a_claim ? claim_of_caller(false) : MMGP_CLAIM_GLANCES, "its address was taken");
  void* result = python.call(originals[kMethod], self, argument, nullptr);
  announcer.leave();
  return result;
}

}  // namespace

void set_interpreter(const mmgp_interpreter& interpreter) { std::memcpy(&python, &interpreter, sizeof python); }

void* wrap_method(mmgp_method method, void* original, const char* doc) {
  static std::array<MethodDefinition, 4> definitions{{
      {"data_ptr", &announce_and_call<MMGP_TENSOR_DATA_PTR>, kTakesNoArgument, nullptr},
      {"const_data_ptr", &announce_and_call<MMGP_TENSOR_CONST_DATA_PTR>, kTakesNoArgument, nullptr},
      {"data_ptr", &announce_and_call<MMGP_STORAGE_DATA_PTR>, kTakesNoArgument, nullptr},
      {"resize_", &announce_and_call<MMGP_STORAGE_RESIZE>, kTakesOneArgument, nullptr},
  }};
  originals.at(method) = original;
  definitions.at(method).doc = doc ? (new std::string(doc))->c_str() : nullptr;
  return &definitions.at(method);
}

// PyTorch takes the hook off once this returns, so the storage can be watched again only later.
void note_native_caller(c10::StorageImpl& storage) {
  if (!could_move(storage)) return;
  const mmgp_claim claim = python.has_gil() != 0 ? claim_of_caller(true) : MMGP_CLAIM_FOR_GOOD;
  Announcer& announcer = announce(storage, claim, "native code took its address");
  if (claim == MMGP_CLAIM_FOR_GOOD || !announcer.is_outermost()) return announcer.leave();
  announcer.leave_later();
}

void fix_in_place(c10::StorageImpl& storage, const char* reason) {
  if (session.is_active) announce(storage, MMGP_CLAIM_FOR_GOOD, reason).leave();
}

}  // namespace mmgp::pager
