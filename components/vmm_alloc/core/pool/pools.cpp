#include "components/vmm_alloc/core/pool/pools.h"

#include <stdexcept>
#include <string>

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {
namespace {

[[noreturn]] void refuse(PoolId id, const char* reason) {
  throw std::invalid_argument("the pool (" + std::to_string(id.first) + ", " + std::to_string(id.second) + ") " +
                              reason);
}

}  // namespace

Pools::Pools(Resources& resources, VramBudget& budget, DeviceTimeline& timeline, const Policy& policy,
             const Observer& observer, std::atomic<int>& captures)
    : resources_(resources),
      budget_(budget),
      timeline_(timeline),
      policy_(policy),
      observer_(observer),
      captures_(captures),
      main_(&make(kMainPool)) {
  make(kPlainPool).segments.emplace(nullptr);
  for (const PoolId& id : {kRamSpillPool, kDriverSpillPool}) make(id).segments.emplace(nullptr).allow_splitting();
}

Pool* Pools::find(PoolId id) {
  const auto found = pools_.find(id);
  return found == pools_.end() ? nullptr : found->second.get();
}

Pool& Pools::at(PoolId id) {
  Pool* pool = find(id);
  if (!pool) refuse(id, "does not exist");
  return *pool;
}

Pool& Pools::region(PoolId id) {
  Pool* pool = find(id);
  return pool ? *pool : make(id);
}

Pool& Pools::plain_part_of(const Pool& pool) {
  Pool* part = find(pool.id.plain_part());
  if (!part) (part = &make(pool.id.plain_part()))->segments.emplace(nullptr);
  part->users = 1;
  return *part;
}

Pool& Pools::retain(PoolId id, std::shared_ptr<SegmentSource> source) {
  if (id.kind != PoolKind::kPrivate) refuse(id, "is not a private pool");
  Pool* pool = find(id);
  if (!pool) pool = &make(id);
  if (source && !pool->segments && pool->heap.pages().empty()) pool->segments.emplace(std::move(source));
  ++pool->users;
  return *pool;
}

void Pools::release(PoolId id) {
  Pool& pool = at(id);
  if (pool.is_dead()) refuse(id, "has no user to release it");
  if (--pool.users > 0) return;
  pool.is_fallback = false;
  if (Pool* part = find(id.plain_part()); part && part != &pool && !part->is_dead()) release(part->id);
  pool.heap.loans().close_all();
  if (observer_) observer_({Change::Kind::kPoolReleased, {}, 0, {resources_.device()}, id});
}

void Pools::forbid_splitting(PoolId id) {
  Pool& pool = at(id);
  if (pool.is_main() || !pool.heap.pages().empty()) refuse(id, "is already split");
  if (!pool.segments) pool.segments.emplace(nullptr);
  pool.segments->forbid_splitting();
}

void Pools::open(Route route) {
  Pool& pool = retain(route.pool);
  if (route.for_capture) {
    pool.heap.keep_views();
    ++captures_;
  }
  if (route.warmup) pool.heap.set_warming_up(++pool.warmups > 0);
  routes_.push_back(std::move(route));
}

void Pools::close(PoolId id) {
  const auto leads_there = [&](const Route& each) { return each.pool == id && !each.warmup; };
  const auto is_own = [&](const Route& each) { return leads_there(each) && each.opener == std::this_thread::get_id(); };
  auto found = std::find_if(routes_.rbegin(), routes_.rend(), is_own);
  if (found == routes_.rend()) found = std::find_if(routes_.rbegin(), routes_.rend(), leads_there);
  if (found == routes_.rend()) refuse(id, "is not being allocated to");
  if (found->for_capture && !found->abandoned) --captures_;
  routes_.erase(std::next(found).base());
  at(id).heap.loans().close_all();
}

void Pools::close_warmup(std::uint64_t serial) {
  const auto found = std::find_if(routes_.begin(), routes_.end(),
                                  [&](const Route& each) { return each.warmup && each.warmup->serial == serial; });
  if (found == routes_.end()) throw std::invalid_argument("this warm-up is over");
  Pool& pool = at(found->pool);
  routes_.erase(found);
  pool.heap.set_warming_up(--pool.warmups > 0);
  pool.heap.loans().close_all();
  release(pool.id);
}

std::optional<Pools::Scope> Pools::scope_of_this_thread(StreamRef hint) {
  for (auto route = routes_.rbegin(); route != routes_.rend(); ++route) {
    if (route->opener != std::this_thread::get_id() || !(route->warmup || route->for_capture)) continue;
    std::optional<StreamRef> stream;
    if (route->warmup) {
      stream = route->warmup->stream;
    } else if (hint.permanent && route->takes(hint.handle)) {
      stream = hint;
    } else if (route->origin) {
      stream = StreamRef{hint.device, *route->origin, true};
    }
    if (stream && route->takes(stream->handle) && find_route(stream->handle).id == route->pool) {
      return Scope{at(route->pool), *stream};
    }
    // Nothing is lent to the warm-up around a capture that may be under way.
    if (route->for_capture && !route->abandoned) break;
  }
  return std::nullopt;
}

void Pools::discount_abandoned_captures() {
  for (Route& route : routes_) {
    if (!route.for_capture || route.abandoned || !route.origin || route.opener != std::this_thread::get_id()) continue;
    bool capturing = true;
    const Status status = resources_.driver().is_capturing(resources_.device(), *route.origin, &capturing);
    route.abandoned = status == Status::kOk && !capturing;
    if (route.abandoned) --captures_;
  }
}

void Pools::sweep() {
  for (auto at = pools_.begin(); at != pools_.end();) {
    Pool& pool = *at->second;
    recount(pool);
    const bool routed =
        std::any_of(routes_.begin(), routes_.end(), [&](const Route& each) { return each.pool == pool.id; });
    const bool spent = pool.is_dead() && !routed && pool.references == 0 && pool.is_empty();
    at = spent && (pool.id.is_private() || pool.id.kind == PoolKind::kRegion) ? pools_.erase(at) : std::next(at);
  }
}

void Pools::recount(Pool& pool) {
  if (&pool == main_) return;
  const PoolStats now = pool.stats();
  pool.reserved.set(now.bytes);
  private_stats_.replace(std::exchange(pool.counted, now), now);
}

Pool& Pools::make(PoolId id) {
  const auto notify = [this, id](Range pages, bool mapped) {
    const Change::Kind kind = mapped ? Change::Kind::kMapped : Change::Kind::kUnmapped;
    if (observer_) observer_({kind, pages.begin, pages.size(), {resources_.device()}, id});
  };
  return *(pools_[id] = std::make_unique<Pool>(id, resources_, budget_, timeline_, policy_, notify));
}

Pool& Pools::find_route(StreamHandle stream, bool skip_warmups) {
  auto found = std::find_if(routes_.rbegin(), routes_.rend(),
                            [&](const Route& each) { return !(skip_warmups && each.warmup) && each.takes(stream); });
  if (found != routes_.rend() && found->warmup) {
    const auto captures = [&](const Route& each) { return each.for_capture && each.takes(stream); };
    if (const auto capture = std::find_if(found, routes_.rend(), captures); capture != routes_.rend())
      found = capture;
    else
      discount_abandoned_captures();
  }
  if (found == routes_.rend()) {
    discount_abandoned_captures();
    return *main_;
  }
  if (std::exchange(found->abandoned, false)) ++captures_;  // The capture had merely not begun yet.
  return at(found->pool);
}

}  // namespace mmgp
