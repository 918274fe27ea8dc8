// Announces whoever takes a storage's address, other than an operator's kernel.
#pragma once

#include "components/pager/session.h"

namespace mmgp::pager {

void set_interpreter(const mmgp_interpreter& interpreter);
// Returns a PyMethodDef.
void* wrap_method(mmgp_method method, void* original, const char* doc);
// Native code is about to be given the address.
void note_native_caller(c10::StorageImpl& storage);
// These three are described in pager.h.
void note_new_storage(c10::StorageImpl& storage);
void* call_as_an_operator(c10::StorageImpl& storage, void* function);
void fix_in_place(c10::StorageImpl& storage, const char* reason);

}  // namespace mmgp::pager
