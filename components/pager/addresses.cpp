#include "components/pager/addresses.h"

#include <c10/core/TensorImpl.h>

#include <array>
#include <cstring>
#include <unordered_map>

#include "components/base/mutex.h"

namespace mmgp::pager {
namespace {

constexpr std::uint32_t kAddressKey = 1;
constexpr std::uint32_t kAllocationKey = 2;
// These three are CPython's METH_VARARGS, METH_NOARGS and METH_O.
constexpr int kTakesATuple = 1;
constexpr int kTakesNoArgument = 4;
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
  void* (*call_with_tuple)(void* callable, void* arguments);
  void* (*globals)();
  int (*has_gil)();
  std::int32_t (*claim_of_caller)(std::int32_t is_native);
  std::int64_t tensor_offset, storage_offset;
} python;
static_assert(sizeof python == sizeof(mmgp_interpreter));
std::array<void*, MMGP_INDUCTOR_EMPTY + 1> originals;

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

void announce_new(Announcer& announcer, c10::StorageImpl& storage, std::uint32_t flags = 0) {
  announcer.add(storage, announcer.next_slots(), MMGP_OPERAND_RESULT | flags);
  announcer.send(MMGP_CLAIM_NONE);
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
  const bool may_matter =
      storage && (kMethod == MMGP_STORAGE_RESIZE ? storage->device_type() == session.device_type : is_on_gpu(*storage));
  if (!may_matter) return python.call(originals[kMethod], self, argument, nullptr);
  const bool needs_a_claim = kMethod != MMGP_STORAGE_RESIZE && could_move(*storage);
  Announcer& announcer =
      announce(*storage, needs_a_claim ? claim_of_caller(false) : MMGP_CLAIM_GLANCES, "its address was taken");
  void* result = python.call(originals[kMethod], self, argument, nullptr);
  if (kMethod == MMGP_STORAGE_RESIZE) announce_new(announcer, *storage);
  announcer.leave();
  return result;
}

// Inductor's code allocates its buffers with no operator.
void* allocate_as_an_operator(void* /*module*/, void* arguments) noexcept {
  if (!session.is_active) return python.call_with_tuple(originals[MMGP_INDUCTOR_EMPTY], arguments);
  Announcer& announcer = Announcer::of_this_thread();
  announcer.enter(kAllocationKey, MMGP_COPIES);
  void* tensor = python.call_with_tuple(originals[MMGP_INDUCTOR_EMPTY], arguments);
  if (c10::StorageImpl* storage = tensor ? storage_in(tensor, MMGP_TENSOR_DATA_PTR) : nullptr)
    announce_new(announcer, *storage);
  announcer.leave();
  return tensor;
}

}  // namespace

void set_interpreter(const mmgp_interpreter& interpreter) { std::memcpy(&python, &interpreter, sizeof python); }

void* wrap_method(mmgp_method method, void* original, const char* doc) {
  static std::array<MethodDefinition, originals.size()> definitions{{
      {"data_ptr", &announce_and_call<MMGP_TENSOR_DATA_PTR>, kTakesNoArgument, nullptr},
      {"const_data_ptr", &announce_and_call<MMGP_TENSOR_CONST_DATA_PTR>, kTakesNoArgument, nullptr},
      {"data_ptr", &announce_and_call<MMGP_STORAGE_DATA_PTR>, kTakesNoArgument, nullptr},
      {"resize_", &announce_and_call<MMGP_STORAGE_RESIZE>, kTakesOneArgument, nullptr},
      {"_empty_strided_cuda", &allocate_as_an_operator, kTakesATuple, nullptr},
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

void note_new_storage(c10::StorageImpl& storage) {
  if (!session.is_active || !is_on_gpu(storage)) return;
  Announcer& announcer = Announcer::of_this_thread();
  announcer.enter(kAllocationKey, MMGP_COPIES);
  announce_new(announcer, storage, MMGP_OPERAND_WRITES);
  announcer.leave();
}

void* call_as_an_operator(c10::StorageImpl& storage, void* function) {
  if (!session.is_active) return python.call(function, nullptr);
  Announcer& announcer = announce(storage, MMGP_CLAIM_GLANCES, nullptr);
  void* result = python.call(function, nullptr);
  announcer.leave();
  return result;
}

void fix_in_place(c10::StorageImpl& storage, const char* reason) {
  if (session.is_active) announce(storage, MMGP_CLAIM_FOR_GOOD, reason).leave();
}

}  // namespace mmgp::pager
