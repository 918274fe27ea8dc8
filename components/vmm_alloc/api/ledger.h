/* The C ABI of the ledger, which knows who holds each allocation. What vmm_alloc.h says of threads and errors holds
 * here too.
 */
#pragma once

/* NOLINTBEGIN(modernize-*): this header is C. */
#include "components/vmm_alloc/api/vmm_alloc.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct mmgp_ledger mmgp_ledger;

typedef enum {
  MMGP_ROLE_UNKNOWN,
  MMGP_ROLE_WEIGHT,
  MMGP_ROLE_GRADIENT,
  MMGP_ROLE_OPTIMIZER_STATE,
  MMGP_ROLE_ACTIVATION, /* A forward pass that autograd records has made it. */
  MMGP_ROLE_BACKWARD    /* A backward pass has made it, and it is no weight's gradient. */
} mmgp_role;

/* A window lasts from one request for its peak to the next. */
typedef enum { MMGP_WHEN_HIGHEST, MMGP_WHEN_PEAK_OF_PHASE, MMGP_WHEN_PEAK_OF_WINDOW, MMGP_WHEN_NOW } mmgp_when;

/* Allocations with one origin, and their ages in seconds. Of their bytes, `away` are not in VRAM, and `where` is 1 if
 * those are spilled, 2 if they are paged out, and 3 if they are asleep. Minor ones are below the size asked for. */
typedef struct {
  uint32_t origin, count;
  uint64_t bytes, largest, away;
  float oldest, newest;
  uint32_t where, is_minor;
} mmgp_group;

/* See Ledger::Moment in ledger/ledger.h. `groups` is an array of mmgp_group. */
typedef struct {
  uint64_t total;
  double seconds_ago;
  uint64_t phase, most_saved;
  mmgp_bytes groups;
} mmgp_moment;

/* The peaks are those since the previous request. `changes` rises whenever the groups of the present have changed. */
typedef struct {
  uint64_t allocated, peak_allocated, peak_reserved, changes;
} mmgp_activity;

/* `inner` and `outer` are the addresses of the innermost and the outermost module, or 0. Each has its class's address
 * and the number of that class's name. `inner_frame` is the index in the stack of the innermost module's frame. */
typedef struct {
  uint64_t tag, epoch, role, stack, inner_frame;
  uint64_t inner, inner_class, inner_name, outer, outer_class, outer_name;
} mmgp_origin;

/* See Ledger::Totals in ledger/ledger.h. */
typedef struct {
  uint64_t origin, count, bytes, freed;
  double lifetimes;
} mmgp_totals;

/* See ledger/python_stack.h. */
typedef struct {
  const void *this_thread, *is_subtype, *line_at, *length_of, *character_at, *code_type, *module_type, *text_type;
  int64_t thread_frame, inner_frame, previous, code, first_local, instruction, first_instruction;
  int64_t argument_count, first_line, file, name, text_state, ascii_text;
} mmgp_python;

typedef enum {
  MMGP_NO_GRAD,
  MMGP_IN_GRAD_MODE,
  MMGP_IN_OPERATOR, /* Grad mode is on, and autograd has passed an operator on to its kernel. */
  MMGP_IN_FUNCTION  /* The forward of a user's autograd Function is running. */
} mmgp_grad_context;
/* With the last, the allocation has the size of a gradient that the running node passes on to a weight. */
typedef enum { MMGP_NO_BACKWARD, MMGP_IN_BACKWARD, MMGP_MAKES_GRADIENT } mmgp_backward;

/* Each thread numbers the autograd nodes that it makes. `node_thread` has made `node`, which is running backward. */
typedef struct {
  uint64_t thread, next_node;
  uint64_t node_thread, node;
  mmgp_grad_context context;
  mmgp_backward backward;
} mmgp_autograd;
/* A probe fills in the zeroed state of the calling thread, which is allocating `size` bytes. It runs under the
 * allocator's locks. */
typedef void (*mmgp_autograd_probe)(uint64_t size, mmgp_autograd* state);

/* Says what a live storage is. `key` is the pager's name for it. The pager looks its address up if `address` is 0. The
 * modules are live Python objects. If they are null, the allocation keeps those of its stack. */
typedef struct {
  void* key;
  uint64_t address;
  const void *inner, *outer;
  int32_t device;
  mmgp_role role;
} mmgp_ownership;

/* A ledger lives as long as the process. */
MMGP_API mmgp_result mmgp_open_ledger(mmgp_ledger** ledger);
MMGP_API mmgp_result mmgp_set_ledger(mmgp_allocator* allocator, mmgp_ledger* ledger);
/* Records another allocator's block in a ledger, as device 0. `change` is the block's size, negated for a free. */
MMGP_API void mmgp_note_in_ledger(void* ledger, uint64_t address, int64_t change, uint64_t total);

/* The Python layout, the probe, the tags and the deaths of modules apply to all ledgers. A null layout stops the
 * reading of stacks, and calls that set it must not overlap. Each thread has its own tag. */
MMGP_API mmgp_result mmgp_set_python(const mmgp_python* python);
MMGP_API void mmgp_set_autograd_probe(mmgp_autograd_probe probe);
MMGP_API uint64_t mmgp_swap_tag(uint64_t tag);
MMGP_API uint32_t mmgp_note_deaths(const uint64_t* modules, uint64_t count);

/* See ledger/ledger.h for these. `allocator` is null for another allocator's ledger. */
MMGP_API mmgp_result mmgp_set_least(mmgp_ledger* ledger, uint64_t least);
MMGP_API mmgp_result mmgp_begin_phase(mmgp_ledger* ledger, uint32_t* phase);
MMGP_API mmgp_result mmgp_reset_origin_totals(mmgp_ledger* ledger);
MMGP_API mmgp_result mmgp_claim_allocation(mmgp_ledger* ledger, mmgp_allocator* allocator, const mmgp_ownership* owner);
MMGP_API mmgp_result mmgp_sum_unclaimed(mmgp_ledger* ledger, int32_t device, double seconds, uint64_t* bytes);
MMGP_API mmgp_result mmgp_origin_of_caller(mmgp_ledger* ledger, uint64_t size, uint32_t* origin);
MMGP_API mmgp_result mmgp_take_activity(mmgp_ledger* ledger, int32_t device, mmgp_activity* activity);
MMGP_API mmgp_result mmgp_get_moment(mmgp_ledger* ledger, int32_t device, mmgp_when when, uint64_t least,
                                     mmgp_moment* moment);
/* `devices` is an array of int32_t, `groups` of mmgp_group, `totals` of mmgp_totals, and `origins` of mmgp_origin. For
 * the format of `fields`, see ledger/origins.h. */
MMGP_API mmgp_result mmgp_list_devices(mmgp_ledger* ledger, mmgp_bytes* devices);
MMGP_API mmgp_result mmgp_list_largest(mmgp_ledger* ledger, int32_t device, uint64_t least, uint64_t most,
                                       mmgp_bytes* groups);
MMGP_API mmgp_result mmgp_list_totals(mmgp_ledger* ledger, mmgp_bytes* totals);
MMGP_API mmgp_result mmgp_list_origins(mmgp_ledger* ledger, const uint32_t* numbers, uint64_t count,
                                       mmgp_bytes* origins);
MMGP_API mmgp_result mmgp_get_class_name(mmgp_ledger* ledger, uint32_t number, mmgp_bytes* name);
MMGP_API mmgp_result mmgp_describe_stack(mmgp_ledger* ledger, uint32_t stack, mmgp_bytes* fields);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */
