/* The C ABI of vmm_alloc's pager. What vmm_alloc.h says of threads, errors and callbacks holds here too.
 *
 * A framework tells the pager of each operator, on the thread that runs it: mmgp_begin_operator, mmgp_use_operands as
 * often as it learns of operands and results, and mmgp_end_operator. Operators do not nest. One allocator in a process
 * can page.
 */
#pragma once

/* NOLINTBEGIN(modernize-*): this header is C. */
#include "components/vmm_alloc/api/vmm_alloc.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  MMGP_PAGING_OFF,      /* No new storage is tracked. Those that are must still be announced. */
  MMGP_PAGING_WATCHING, /* Storages are tracked, for a recording, and none is evicted. */
  MMGP_PAGING_ON,
  MMGP_PAGING_CHECKING /* Small storages are tracked too. All are evicted before each operator, and their blocks ruined.
                        */
} mmgp_paging;

/* A key is the framework's name for a storage, and an owner is its handle to one that is tracked. */
typedef struct {
  /* These three run under the pager's lock, while the storage is known to be alive. */
  uint64_t (*address_of)(void* key);
  /* Returns an owner, or null unless the storage alone has its block, which has this size. Its deleter must call
   * mmgp_bury. */
  void* (*track)(void* key, uint64_t size);
  /* Points the storage to an address. While it is watched, the framework must notice anybody who takes that address. If
   * somebody has, this returns 0 and changes nothing. */
  int32_t (*point)(void* owner, uint64_t address, int32_t is_watched);
  /* These three run with no lock held. The first keeps the storage alive until the second, or returns 0 if it is dying.
   */
  int32_t (*retain)(void* owner);
  void (*release)(void* owner);
  void (*forget)(void* owner);
  /* Says whether the calling thread's operators are being announced. If not, that thread evicts nothing. */
  int32_t (*sees_operators)(void);
} mmgp_framework;

typedef enum {
  MMGP_COMPUTES,
  MMGP_PASSES_ONCE,  /* It reads and writes each byte once, so it is as fast on RAM as after a fetch. */
  MMGP_COPIES,       /* It only allocates or copies, as loading and saving do. */
  MMGP_TAKES_ADDRESS /* It is no operator, but a call that hands out its operand's address. */
} mmgp_operator_kind;

/* What may become of the operands' addresses after the operator. With any claim, the operands count as written. */
typedef enum {
  MMGP_CLAIM_NONE,
  MMGP_CLAIM_BRIEF, /* A kernel is queued on the same stream, within the thread's next 8 operators or 1,024 addresses.
                     */
  MMGP_CLAIM_COLLECTIVE, /* The same, on any stream. */
  MMGP_CLAIM_COMPARES,   /* They are compared with others, in a loop. Nothing is fetched for this or the next. */
  MMGP_CLAIM_GLANCES,    /* They are looked at once. */
  MMGP_CLAIM_FOR_GOOD
} mmgp_claim;

typedef enum {
  MMGP_OPERAND_WRITES = 1,
  MMGP_OPERAND_IN_PLACE = 2, /* So little of the storage is used that it is not worth a fetch. */
  MMGP_OPERAND_RESULT = 4    /* It is ignored, unless it is new. */
} mmgp_operand_flag;

/* A storage is tracked from its first announcement, if the thread allocated it during this operator. A result that is
 * also written may have been allocated just before. `slot` tells an operator's operands apart, and is the same at each
 * call of it. */
typedef struct {
  void* key;
  uint32_t slot, flags;
} mmgp_operand;

typedef struct {
  mmgp_stat paged_out;
  uint64_t twins; /* This is the pinned RAM that is held for twins, in use or not. */
  uint64_t moved_out, moved_in;
  double seconds_waited;
  uint64_t fixed;
} mmgp_paging_stats;

/* One line of a trace, for one device. `kind` is the line's letter, and the next three fields are its numbers:
 * an ID and a size for `a`, an ID for `f` and `x`, and an ID, a slot and flags for `u`. For `o` they are the operator's
 * key, its kind, and the operators skipped before it. Only `o` has the last three: the nanoseconds of the CPU before
 * the operator and of the GPU in it, and whether the CPU first waits for the GPU. */
typedef struct {
  uint64_t kind, first, second, third, on_cpu, on_gpu, follows_a_wait;
} mmgp_record;

typedef struct {
  double seconds, seconds_with_room, seconds_waited, driver_seconds;
  uint64_t moved_out, moved_in, used_in_place, peak_paged_out, ram;
} mmgp_estimate;

/* The framework must outlive the allocator. A site's line is the innermost Python frame that is in none of
 * `own_folders`, a list that ends with a null pointer. */
MMGP_API mmgp_result mmgp_connect_framework(mmgp_allocator* allocator, const mmgp_framework* framework,
                                            const char* const* own_folders);
MMGP_API mmgp_result mmgp_set_paging(mmgp_allocator* allocator, mmgp_paging paging);
MMGP_API mmgp_result mmgp_tracks_any(mmgp_allocator* allocator, int32_t* answer);

MMGP_API mmgp_result mmgp_begin_operator(mmgp_allocator* allocator, uint32_t key, mmgp_operator_kind kind);
/* The operands are on the stream's device, and stay where they are from this call until the operator's end. Any work on
 * a stream other than the default one must be announced, even with no operand. `reason` explains a claim for good. */
MMGP_API mmgp_result mmgp_use_operands(mmgp_allocator* allocator, mmgp_stream stream, const mmgp_operand* operands,
                                       uint64_t count, mmgp_claim claim, const char* reason);
/* With a `reason`, all that the operator has used or made is fixed in place. */
MMGP_API mmgp_result mmgp_end_operator(mmgp_allocator* allocator, int32_t was_on_gpu, const char* reason);
/* Says whether the pager has anything to do with a storage: it is tracked and not fixed, or it may be about to be. */
MMGP_API mmgp_result mmgp_could_move(mmgp_allocator* allocator, void* key, int32_t* answer);
/* Notes the death of the storage that points to `address`. Gives the block that the framework must free, or else 0. */
MMGP_API mmgp_result mmgp_bury(mmgp_allocator* allocator, uint64_t address, uint64_t* block);

MMGP_API mmgp_result mmgp_get_paging_stats(mmgp_allocator* allocator, int32_t device, mmgp_paging_stats* stats);
/* Lists the sites in the order in which they first fixed a storage, with what each has fixed now. */
MMGP_API mmgp_result mmgp_list_sites(mmgp_allocator* allocator,
                                     void (*visit)(int32_t device, const char* reason, const char* line,
                                                   uint64_t storages, uint64_t bytes));

/* Plays a recorded job `runs` times on a simulated GPU, and describes the last run. `bus_rate` is in bytes a second. */
MMGP_API mmgp_result mmgp_estimate_paging(const mmgp_record* records, uint64_t count, uint64_t vram, double bus_rate,
                                          int32_t runs, mmgp_estimate* estimate);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */
