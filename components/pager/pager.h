/* The C ABI of the pager's library for PyTorch. Only mmgp's Python package calls it, with the GIL held. */
#pragma once

/* NOLINTBEGIN(modernize-*): this header is C. */
#include "components/vmm_alloc/api/paging.h"

#define MMGP_PAGER_VERSION "0.1.0"
#define MMGP_PAGER_ABI 1

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  MMGP_TENSOR_DATA_PTR,
  MMGP_TENSOR_CONST_DATA_PTR,
  MMGP_STORAGE_DATA_PTR,
  MMGP_STORAGE_RESIZE,
  MMGP_INDUCTOR_EMPTY
} mmgp_method;

/* This is added to a claim if it holds for all code with the caller's globals. Those must then be kept alive. */
#define MMGP_CLAIM_OF_THE_MODULE 256

typedef struct {
  /* These are PyObject_CallFunctionObjArgs, PyObject_CallObject, PyEval_GetGlobals and PyGILState_Check. */
  void *call, *call_with_tuple, *globals, *has_gil;
  /* Returns the mmgp_claim of the Python code that is taking an address, itself or through native code. */
  int32_t (*claim_of_caller)(int32_t is_native);
  /* These say where a tensor object has its TensorImpl's address, and a storage object its StorageImpl's. */
  int64_t tensor_offset, storage_offset;
} mmgp_interpreter;

MMGP_API int32_t mmgp_pager_abi(void);
MMGP_API int32_t mmgp_pager_vmm_abi(void);
MMGP_API int32_t mmgp_pager_torch(void);
MMGP_API const char* mmgp_pager_version(void);

/* Connects PyTorch to the pager of `core`, which must be behind its CUDA allocator. With `on_cpu`, it must be behind
 * the CPU allocator instead, as in tests. This function and the next return null, or else why they failed. */
MMGP_API const char* mmgp_pager_connect(mmgp_allocator* core, const mmgp_interpreter* interpreter,
                                        const char* const* own_folders, int32_t on_cpu);
MMGP_API const char* mmgp_pager_set_mode(mmgp_paging mode);
/* Says that a profiler is about to start. */
MMGP_API void mmgp_pager_show_operators(void);
/* Says that the operators of a namespace keep no address. */
MMGP_API void mmgp_pager_vouch(const char* name_space);
/* Returns a PyMethodDef for a method that announces its caller, and then calls `original`. */
MMGP_API void* mmgp_pager_wrap(mmgp_method method, void* original, const char* doc);
/* Tracks a StorageImpl that this thread has just made, outside any operator. */
MMGP_API void mmgp_pager_note_new(void* storage);
/* Calls a Python function that may write a StorageImpl where it is, and keeps no address. Returns its result. */
MMGP_API void* mmgp_pager_call(void* storage, void* function);
/* Brings a StorageImpl back if it can, and fixes it in place. */
MMGP_API void mmgp_pager_fix(void* storage, const char* reason);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */
