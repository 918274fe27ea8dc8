/* The C ABI of vmm_alloc.
 *
 * Any thread may call any function. None lets an exception out: one that does not return MMGP_OK leaves the reason in
 * mmgp_last_error, and the allocator stays usable. No callback may let one in, since the two sides can have different
 * C++ runtimes.
 */
#pragma once

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <stdint.h>

#define MMGP_VMM_VERSION "0.6.0"
/* The ABI number goes up whenever a caller built for the previous header would break. */
#define MMGP_VMM_ABI 8

#ifdef _WIN32
#define MMGP_API __declspec(dllexport)
#else
#define MMGP_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { MMGP_OK, MMGP_OUT_OF_MEMORY, MMGP_INVALID_ARGUMENT, MMGP_FAILED, MMGP_OUT_OF_RAM } mmgp_result;

typedef struct mmgp_allocator mmgp_allocator;

/* Requests from `large_request` bytes up may get pages of `largest_page` bytes. */
typedef struct {
  uint64_t large_request;
  uint64_t largest_page;
} mmgp_policy;

typedef struct {
  uint64_t handle; /* A CUstream. */
  int32_t device;
  /* This is nonzero if the stream is never destroyed. Any other stream is touched only in calls that name it. */
  int32_t permanent;
} mmgp_stream;

/* What an allocation or a free did, and the device's totals just after it. */
typedef struct {
  uint64_t address;
  uint64_t size;
  uint64_t allocated;
  uint64_t reserved;
  int32_t device;
  int32_t plain;
} mmgp_receipt;

typedef struct {
  uint64_t room; /* The allocator may still take this much: the lesser of the free VRAM and what the limit leaves. */
  uint64_t total;
  uint64_t limit; /* This is UINT64_MAX if there is no limit. */
} mmgp_memory;

typedef struct {
  uint64_t current, peak, added, removed;
} mmgp_stat;

typedef struct {
  mmgp_stat all, in_slabs, outside_slabs;
} mmgp_split_stat;

/* See core/common/counters.h. */
typedef struct {
  mmgp_split_stat blocks, allocated_bytes, active_blocks, active_bytes, requested_bytes;
  mmgp_split_stat segments, reserved_bytes, stranded_runs, stranded_bytes;
  uint64_t recoveries, failures, synchronizations, pages_created, pages_released;
  uint64_t peak_since_mark, small_cached, free_runs, views, retired_views, mappings, mappings_made, driver_calls, pools;
  mmgp_stat spilled, spill_reserved;
  uint64_t driver_spilled, asleep;
} mmgp_counters;

/* What the allocator that was in place before this one still holds on a device. See core/common/counters.h. */
typedef struct {
  uint64_t blocks, allocated, requested, segments, reserved, peak_allocated, peak_reserved;
} mmgp_inherited;

typedef struct {
  uint64_t calls;
  double microseconds;
} mmgp_driver_usage;

/* PyTorch's name for a private pool. {0, 0} is the main pool, and in answers it stands for all memory outside the
 * private pools. */
typedef struct {
  uint64_t first, second;
} mmgp_pool;

/* A private pool's plain (cudaMalloc-backed) blocks are listed in a second entry with the same ID and no users. */
typedef struct {
  mmgp_pool id;
  uint64_t users;
  mmgp_stat reserved;
} mmgp_pool_info;

/* A source is a user's allocator of segments, and is called with no lock held. `allocate` returns 0 if it is out of
 * memory. `drop` is called when `context` is no longer needed. */
typedef struct {
  void* context;
  uint64_t (*allocate)(void* context, uint64_t size, uint64_t stream);
  void (*free)(void* context, uint64_t address);
  void (*drop)(void* context);
} mmgp_source;

/* A route sends an allocation to a pool if `takes` accepts its stream. `takes` runs in the allocating thread, under the
 * device's lock. */
typedef struct {
  void* context;
  int32_t (*takes)(void* context, uint64_t stream);
  void (*drop)(void* context);
  int32_t for_capture; /* This is nonzero if streams may start to capture while the route is open. */
  mmgp_stream stream;  /* This is the caller's stream. If it is capturing already, the route is for a capture too. */
} mmgp_route;

typedef enum { MMGP_FREE, MMGP_ALLOCATED, MMGP_AWAITING_STREAMS } mmgp_state;
typedef enum { MMGP_IN_PAGES, MMGP_IN_SLAB, MMGP_IN_SEGMENT } mmgp_container;

/* A block, or a run of free bytes. See core/pool/observer.h. */
typedef struct {
  uint64_t address, size, requested;
  uint64_t whole_address, whole_size, serial;
  mmgp_stream stream;
  mmgp_pool pool;
  mmgp_state state;
  mmgp_container container;
} mmgp_piece;

typedef enum {
  MMGP_BLOCK_ALLOCATED,
  MMGP_FREE_REQUESTED,
  MMGP_FREE_COMPLETED,
  MMGP_SEGMENT_ADDED,
  MMGP_SEGMENT_REMOVED,
  MMGP_PAGES_MAPPED,
  MMGP_PAGES_UNMAPPED
} mmgp_change_kind;

typedef struct {
  uint64_t address, size;
  mmgp_stream stream;
  mmgp_pool pool;
  mmgp_change_kind kind;
} mmgp_change;

/* What another process needs to open a block. The handle is a ticket (mmgp's own IPC handle) or, for a block in a
 * segment, PyTorch's form of CUDA's IPC handle. */
typedef struct {
  char handle[128];
  uint64_t size;   /* This is the handle's length in bytes. */
  uint64_t offset; /* This is the block's offset in the memory that the handle opens. */
} mmgp_shared;

typedef enum { MMGP_APART, MMGP_OVERLAPPING, MMGP_SAME } mmgp_likeness;

/* See core/common/policy.h. */
typedef enum { MMGP_SPILL_OFF, MMGP_SPILL_WHOLE, MMGP_SPILL_SHORTFALL, MMGP_SPILL_AHEAD } mmgp_spill;

typedef struct {
  uint64_t on_host, on_device;
} mmgp_pinned;

/* A listener is called with no lock held: when spilled blocks get new memory, when a request fails, before the
 * first request, at the first eviction and when the pager's RAM grows after that, and when a new site fixes a storage.
 */
typedef enum {
  MMGP_NOTICE_SPILL,
  MMGP_NOTICE_OUT_OF_MEMORY,
  MMGP_NOTICE_FIRST_REQUEST,
  MMGP_NOTICE_PAGED_OUT,
  MMGP_NOTICE_FIXED
} mmgp_notice;
typedef void (*mmgp_listener)(mmgp_notice notice, int32_t device, uint64_t size);

/* An observer is called under the device's lock, by the thread that made the change. It must not throw or call the
 * allocator. */
typedef void (*mmgp_observer)(void* context, const mmgp_change* change);

/* A pressure callback is called, with no lock held, by the thread that is out of memory. A positive result asks for
 * another try. */
typedef int64_t (*mmgp_pressure_callback)(uint64_t size, int32_t device);

/* Bytes that a function returns. They stay valid until the same thread's next call that returns mmgp_bytes. */
typedef struct {
  const void* data;
  uint64_t size;
} mmgp_bytes;

typedef struct {
  mmgp_stat blocks, bytes, chunks, held;
} mmgp_host_stats;

MMGP_API int32_t mmgp_vmm_abi(void);
MMGP_API const char* mmgp_vmm_version(void);
/* Returns the reason for this thread's last failed call. */
MMGP_API const char* mmgp_last_error(void);
/* Instead of throwing, a source's `allocate`, a route's `takes`, a visitor of pools or pieces, a collector, a pressure
 * callback, a refresher or a waiver calls this and returns. The call that it serves then fails with MMGP_FAILED and
 * this text. */
MMGP_API void mmgp_fail_callback(const char* text);

/* Opens an allocator on NVIDIA's driver, which it loads but does not start. A device gets its context at first use. */
MMGP_API mmgp_result mmgp_open(const mmgp_policy* policy, mmgp_allocator** allocator);
/* Opens an allocator on one simulated GPU with `vram` free bytes. Its addresses have no memory behind them. */
MMGP_API mmgp_result mmgp_open_simulated(const mmgp_policy* policy, uint64_t vram, mmgp_allocator** allocator);
/* Frees everything, live blocks too. No other call may be under way. */
MMGP_API void mmgp_close(mmgp_allocator* allocator);

/* The block may be used on `stream` at once, and on other streams after they have waited for that one. A size of 0
 * gives the address 0. */
MMGP_API mmgp_result mmgp_allocate(mmgp_allocator* allocator, uint64_t size, mmgp_stream stream, mmgp_receipt* receipt);
/* Work on the block may still be queued on its own stream and on the recorded ones. The address 0 is ignored, and so is
 * every address in a forked child. */
MMGP_API mmgp_result mmgp_free(mmgp_allocator* allocator, uint64_t address, mmgp_receipt* receipt);
MMGP_API mmgp_result mmgp_record_stream(mmgp_allocator* allocator, uint64_t address, mmgp_stream stream);
/* Waits for the devices, and gives every wholly free page back to the driver. */
MMGP_API mmgp_result mmgp_empty_cache(mmgp_allocator* allocator);

/* Allocates like mmgp_allocate, but the block is plain (cudaMalloc-backed), unless a route leads to a pool with a
 * source. */
MMGP_API mmgp_result mmgp_allocate_plain(mmgp_allocator* allocator, uint64_t size, mmgp_stream stream,
                                         mmgp_receipt* receipt);
/* Gives the freed plain blocks outside the private pools back to the driver. */
MMGP_API mmgp_result mmgp_empty_plain(mmgp_allocator* allocator);
/* Between these two calls, which nest, this thread's mmgp_allocate is mmgp_allocate_plain. */
MMGP_API mmgp_result mmgp_enter_plain(mmgp_allocator* allocator);
MMGP_API mmgp_result mmgp_leave_plain(mmgp_allocator* allocator);
/* Allocates at `address`, in free bytes that a block of `stream` had before. The block is in `pool` or, if that is
 * null, in the pool that the open routes choose. */
MMGP_API mmgp_result mmgp_allocate_at(mmgp_allocator* allocator, uint64_t address, uint64_t size, mmgp_stream stream,
                                      const mmgp_pool* pool, mmgp_receipt* receipt);

/* Adds a user to a pool. A pool that has no memory yet will take it from `source`, or from pages if that is null. */
MMGP_API mmgp_result mmgp_retain_pool(mmgp_allocator* allocator, int32_t device, mmgp_pool pool,
                                      const mmgp_source* source);
/* A pool with no user gives its free memory back at a shortage, or when the cache is emptied. */
MMGP_API mmgp_result mmgp_release_pool(mmgp_allocator* allocator, int32_t device, mmgp_pool pool);
MMGP_API mmgp_result mmgp_empty_pool(mmgp_allocator* allocator, mmgp_pool pool);
/* Opening a route adds a user to the pool, and closing it does not remove that user. The newest route that accepts an
 * allocation gets it. */
MMGP_API mmgp_result mmgp_open_route(mmgp_allocator* allocator, int32_t device, mmgp_pool pool, mmgp_route route);
MMGP_API mmgp_result mmgp_close_route(mmgp_allocator* allocator, int32_t device, mmgp_pool pool);
/* Sets whether the main pool may fall back to this pool's free bytes when it is out of memory (use_on_oom). */
MMGP_API mmgp_result mmgp_set_pool_lends(mmgp_allocator* allocator, int32_t device, mmgp_pool pool, int32_t lends);
/* Gives each of the pool's blocks a segment of its own. */
MMGP_API mmgp_result mmgp_forbid_splitting(mmgp_allocator* allocator, int32_t device, mmgp_pool pool);

/* Routes this thread's allocations on `stream`, which must outlive the warm-up, to a pool. Until the end, the pool has
 * one more user, and its streams share what they have finished with. */
MMGP_API mmgp_result mmgp_begin_warmup(mmgp_allocator* allocator, mmgp_pool pool, mmgp_stream stream, uint64_t* warmup);
MMGP_API mmgp_result mmgp_end_warmup(mmgp_allocator* allocator, int32_t device, uint64_t warmup);
/* Between these two calls, which nest, the warm-ups that this thread had begun take nothing. */
MMGP_API mmgp_result mmgp_suspend_warmups(mmgp_allocator* allocator, uint64_t* before);
MMGP_API mmgp_result mmgp_resume_warmups(mmgp_allocator* allocator, uint64_t before);
MMGP_API mmgp_result mmgp_count_blocks(mmgp_allocator* allocator, int32_t device, mmgp_pool pool, uint64_t* count);
/* These two ask whether mmgp_record_stream has recorded other streams on a block, and make `stream` wait for them. */
MMGP_API mmgp_result mmgp_has_other_streams(mmgp_allocator* allocator, int32_t device, uint64_t address,
                                            int32_t* answer);
MMGP_API mmgp_result mmgp_wait_for_other_streams(mmgp_allocator* allocator, uint64_t address, mmgp_stream stream);
/* Compares the physical bytes behind two ranges. Memory that is not ours is compared by address. */
MMGP_API mmgp_result mmgp_compare_memory(mmgp_allocator* allocator, int32_t device, uint64_t first, uint64_t first_size,
                                         uint64_t second, uint64_t second_size, mmgp_likeness* likeness);

/* Guards a graph's input. Gives a DLManagedTensor of a whole block's bytes, or null if the block cannot be lent. If its
 * deleter runs in a warm-up or a capture of the calling thread, the bytes are lent to that pass's pool until
 * mmgp_end_watch or the end of the pass. */
MMGP_API mmgp_result mmgp_watch(mmgp_allocator* allocator, uint64_t address, uint64_t size, mmgp_stream stream,
                                uint64_t* watch, void** dlpack);
MMGP_API mmgp_result mmgp_end_watch(mmgp_allocator* allocator, int32_t device, uint64_t watch, int32_t* lent);

/* See core/graphs/output_plan.h. A plan records allocations from the moment that it is opened. */
MMGP_API mmgp_result mmgp_open_plan(mmgp_allocator* allocator, int32_t device, mmgp_pool pool, uint64_t* plan);
MMGP_API mmgp_result mmgp_pause_plan(mmgp_allocator* allocator, int32_t device, uint64_t plan);
MMGP_API mmgp_result mmgp_bind_output(mmgp_allocator* allocator, int32_t device, uint64_t plan, uint64_t address);
MMGP_API mmgp_result mmgp_follow_plan(mmgp_allocator* allocator, int32_t device, uint64_t plan);
MMGP_API mmgp_result mmgp_finish_plan(mmgp_allocator* allocator, int32_t device, uint64_t plan, int32_t* same_order);
MMGP_API mmgp_result mmgp_close_plan(mmgp_allocator* allocator, int32_t device, uint64_t plan);

/* The caller keeps the block alive while other processes use it. The first ticket starts a thread that serves them. */
MMGP_API mmgp_result mmgp_share(mmgp_allocator* allocator, uint64_t address, mmgp_shared* shared);
MMGP_API int32_t mmgp_is_ticket(const char* handle, uint64_t size);
/* Maps the block of a process that is still running. Closing waits for the device. */
MMGP_API mmgp_result mmgp_open_ticket(mmgp_allocator* allocator, int32_t device, const char* ticket, uint64_t size,
                                      uint64_t* address);
MMGP_API mmgp_result mmgp_close_ticket(mmgp_allocator* allocator, int32_t device, uint64_t address);

MMGP_API mmgp_result mmgp_set_spill(mmgp_allocator* allocator, mmgp_spill spill);
/* `waives` is asked, with no lock held, before a request of several times the largest live block spills. If it says
 * that the calling thread would try a smaller one, the request fails instead. */
MMGP_API mmgp_result mmgp_set_waiver(mmgp_allocator* allocator, int32_t (*waives)(void));
MMGP_API mmgp_result mmgp_set_listener(mmgp_allocator* allocator, mmgp_listener listener);
/* While it is told of a failed request, the listener may add sentences to that error's message. */
MMGP_API mmgp_result mmgp_explain_failure(const char* text);
/* Puts this thread's later blocks in `region`, unless a route or mmgp_enter_plain takes them. 0 means no region. */
MMGP_API mmgp_result mmgp_set_region(mmgp_allocator* allocator, uint64_t region, uint64_t* before);
/* Unspilling, sleeping and waking wait for the device and change the pages behind live addresses, which no thread may
 * use meanwhile. */
MMGP_API mmgp_result mmgp_unspill(mmgp_allocator* allocator, int32_t device, uint64_t* moved);
MMGP_API mmgp_result mmgp_sleep(mmgp_allocator* allocator, uint64_t region, int32_t keep, uint64_t* freed);
MMGP_API mmgp_result mmgp_wake(mmgp_allocator* allocator, uint64_t region, uint64_t* taken);

/* Allocates zeroed, pinned RAM that every device can reach. This gives `device` a context. */
MMGP_API mmgp_result mmgp_pin(mmgp_allocator* allocator, int32_t device, const char* owner, uint64_t size,
                              mmgp_pinned* pinned);
/* Frees pinned RAM after a wait for all devices. That happens now if `may_wait` is set and no capture is known, or else
 * at a later such call, at mmgp_collect_pinned or at mmgp_empty_cache. */
MMGP_API mmgp_result mmgp_unpin(mmgp_allocator* allocator, uint64_t on_host, int32_t may_wait);
MMGP_API mmgp_result mmgp_collect_pinned(mmgp_allocator* allocator);
/* These serve a framework's own pinned tensors from a cache (see core/device/pinned_cache.h). A forked child shares
 * their RAM, and there freeing and releasing do nothing. `found` is 0 if no such block holds the address `inside`.
 * With a negative `device` only the cache is searched, and the address may be 0. */
MMGP_API mmgp_result mmgp_host_allocate(mmgp_allocator* allocator, int32_t device, uint64_t size, uint64_t* address);
MMGP_API mmgp_result mmgp_host_free(mmgp_allocator* allocator, uint64_t address);
MMGP_API mmgp_result mmgp_host_record_stream(mmgp_allocator* allocator, uint64_t inside, mmgp_stream stream,
                                             int32_t* found);
MMGP_API mmgp_result mmgp_host_release(mmgp_allocator* allocator, int32_t only_if_short);
/* Without caching, the cache is emptied, and mmgp_host_release does not wait for a shortage. */
MMGP_API mmgp_result mmgp_host_set_caching(mmgp_allocator* allocator, int32_t is_caching);
MMGP_API mmgp_result mmgp_host_get_stats(mmgp_allocator* allocator, mmgp_host_stats* stats);
/* Resets the peaks, or else the totals. */
MMGP_API mmgp_result mmgp_host_reset_stats(mmgp_allocator* allocator, int32_t peaks);
/* All of a process's allocators share one cap and one account of pinned RAM, spill and regions included. 0 is no cap.
 */
MMGP_API mmgp_result mmgp_set_ram_cap(mmgp_allocator* allocator, uint64_t cap);
/* Before RAM is refused, `relief` may empty a cache and return its bytes. It runs under the allocator's locks. */
MMGP_API mmgp_result mmgp_set_ram_relief(mmgp_allocator* allocator, uint64_t (*relief)(void));
MMGP_API mmgp_result mmgp_list_owners(mmgp_allocator* allocator,
                                      void (*visit)(const char* owner, uint64_t blocks, uint64_t bytes));
/* Gives the machine's RAM, or its container's limit. */
MMGP_API mmgp_result mmgp_get_ram_total(mmgp_allocator* allocator, uint64_t* total);

/* The two listings call `visit` with no lock held, and create no context on an unused device. Pieces come in the order
 * of their addresses. A pool's plain blocks are listed as a second pool with the same id. */
MMGP_API mmgp_result mmgp_list_pools(mmgp_allocator* allocator, int32_t device,
                                     void (*visit)(void* context, const mmgp_pool_info* pool), void* context);
MMGP_API mmgp_result mmgp_list_pieces(mmgp_allocator* allocator, int32_t device,
                                      void (*visit)(void* context, const mmgp_piece* piece), void* context);
/* Returns MMGP_INVALID_ARGUMENT if no live block starts at `address`. */
MMGP_API mmgp_result mmgp_find_block(mmgp_allocator* allocator, uint64_t address, mmgp_piece* block);
MMGP_API mmgp_result mmgp_set_observer(mmgp_allocator* allocator, mmgp_observer observer, void* context);
/* The collector is the framework's own chance to free memory. It is called like the pressure callback, and before
 * it. */
MMGP_API mmgp_result mmgp_set_collector(mmgp_allocator* allocator, mmgp_pressure_callback collector);

/* Reclaim hooks are mmgp's own ways of freeing VRAM. They are called like the pressure callback and before it, in the
 * order of their addition, and do not turn off spilling ahead. Adding one twice, or removing an unknown one, does
 * nothing. A hook that has been removed may still be running. */
MMGP_API mmgp_result mmgp_add_reclaim_hook(mmgp_allocator* allocator, mmgp_pressure_callback hook);
MMGP_API mmgp_result mmgp_remove_reclaim_hook(mmgp_allocator* allocator, mmgp_pressure_callback hook);

/* Reports what the previous allocator still holds. That memory counts in the device's figures and against its limit.
 * Unless there is none, the device gets a context. */
MMGP_API mmgp_result mmgp_set_inherited(mmgp_allocator* allocator, int32_t device, const mmgp_inherited* inherited);
/* Says that the previous allocator is about to take `size` more bytes, or an unknown number if that is 0. Our cache is
 * released if it may be in the way. `is_allowed` says whether the limit leaves room. The refresher is not called. */
MMGP_API mmgp_result mmgp_make_way(mmgp_allocator* allocator, int32_t device, uint64_t size, int32_t* is_allowed);
/* `refresh` is called, with no lock held, before figures are read or reset. It may call mmgp_set_inherited. */
MMGP_API mmgp_result mmgp_set_refresher(mmgp_allocator* allocator, int32_t (*refresh)(void));

/* Says that another library may capture streams of its own, so that no event is ever recorded on a whole device. */
MMGP_API mmgp_result mmgp_expect_hidden_captures(mmgp_allocator* allocator);

/* Caps what each device reserves, at `bytes` (0 for no cap) and at `share` of its VRAM (1 for no cap). */
MMGP_API mmgp_result mmgp_set_limit(mmgp_allocator* allocator, uint64_t bytes, double share);
/* Sets the VRAM that stays free on each device. The default is 0, or with spill on, what core/common/policy.h says. */
MMGP_API mmgp_result mmgp_set_headroom(mmgp_allocator* allocator, uint64_t bytes);
/* Caps one device at a fraction of its VRAM, independently of mmgp_set_limit. */
MMGP_API mmgp_result mmgp_set_fraction(mmgp_allocator* allocator, int32_t device, double fraction);
MMGP_API mmgp_result mmgp_get_fraction(mmgp_allocator* allocator, int32_t device, double* fraction);
/* A null callback removes the current one. A callback that is replaced may still be running. */
MMGP_API mmgp_result mmgp_set_pressure_callback(mmgp_allocator* allocator, mmgp_pressure_callback callback);

/* Reading or resetting the counters creates no context on an unused device. */
MMGP_API mmgp_result mmgp_get_counters(mmgp_allocator* allocator, int32_t device, mmgp_counters* counters);
MMGP_API mmgp_result mmgp_reset_peaks(mmgp_allocator* allocator, int32_t device);
MMGP_API mmgp_result mmgp_reset_totals(mmgp_allocator* allocator, int32_t device);
MMGP_API mmgp_result mmgp_reset_mark(mmgp_allocator* allocator, int32_t device);

MMGP_API mmgp_result mmgp_get_memory(mmgp_allocator* allocator, int32_t device, mmgp_memory* memory);
/* Gives the size of the largest block that `stream` could have now, without a wait. */
MMGP_API mmgp_result mmgp_largest_block(mmgp_allocator* allocator, mmgp_stream stream, uint64_t* size);

MMGP_API mmgp_result mmgp_is_capturing(mmgp_allocator* allocator, mmgp_stream stream, int32_t* answer);
/* Makes the device's context current in this thread if none is. No other call changes the current context. */
MMGP_API mmgp_result mmgp_adopt_thread(mmgp_allocator* allocator, int32_t device);
/* From now on, no CUDA call of this thread invalidates another thread's capture. */
MMGP_API mmgp_result mmgp_relax_thread(mmgp_allocator* allocator);
/* Lets `accessor` use the memory of `device`, present and future. */
MMGP_API mmgp_result mmgp_enable_peer(mmgp_allocator* allocator, int32_t device, int32_t accessor);
/* Lets `accessor` use the mapped pages of `device`, but not its plain blocks. This gives `accessor` no context. */
MMGP_API mmgp_result mmgp_grant_peer(mmgp_allocator* allocator, int32_t device, int32_t accessor);
/* Queues a copy on a stream of the source device, with or without peer access. Returns CUDA's own result code. */
MMGP_API int32_t mmgp_copy(mmgp_allocator* allocator, int32_t to_device, uint64_t to, uint64_t from, uint64_t size,
                           mmgp_stream stream);

/* See ledger/trace.h and ledger/page_map.h. */
MMGP_API mmgp_result mmgp_set_tracing(mmgp_allocator* allocator, int32_t on);
MMGP_API mmgp_result mmgp_take_trace(mmgp_allocator* allocator, mmgp_bytes* lines);
MMGP_API mmgp_result mmgp_map_pages(mmgp_allocator* allocator, int32_t device, uint64_t most_cells, uint64_t* cell_size,
                                    mmgp_bytes* cells);

/* These two need a simulated allocator. They create a stream, and give the count and time of the driver calls so
 * far. */
MMGP_API mmgp_result mmgp_simulated_stream(mmgp_allocator* allocator, mmgp_stream* stream);
MMGP_API mmgp_result mmgp_simulated_usage(mmgp_allocator* allocator, mmgp_driver_usage* usage);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */
