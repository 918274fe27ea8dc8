#include "components/vmm_alloc/paging/operator_steps.h"

namespace mmgp::paging {
namespace {

constexpr std::uint64_t kOperatorsInABriefClaim = 8;
constexpr Bytes kSmallestTimedInputs = 4 * MiB;
// A block that spilled in place is worth moving once it has outlived the temporaries around it.
constexpr Tick kAgeToLeaveASpilledBlock = 32;

bool is_only_for_its_address(Claim claim) { return claim == Claim::kCompares || claim == Claim::kGlances; }

// Nobody but the present call knows the storage's address.
bool is_held_by_one(const Storage& storage) { return storage.holds == 1 && !storage.fixed_by && !storage.is_dead; }

}  // namespace

void OperatorSteps::use(Caller& caller, const Request& request, bool tracks_new_storages) {
  const bool is_followed = parts_.bus.admit(request.stream);
  const Claim claim = is_followed ? request.claim : Claim::kForGood;
  const char* reason = is_followed || request.claim == Claim::kForGood
                           ? request.reason
                           : "it was used in a CUDA graph or on an external stream";
  std::vector<Named> named;
  bool any_is_in_ram = false;
  for (const Operand* operand = request.operands; operand != request.operands + request.count; ++operand) {
    Storage* storage = parts_.registry.find(operand->key);
    const bool is_new = !storage && tracks_new_storages && (storage = track(caller, *operand)) != nullptr;
    if (!storage || storage->fixed_by || (!is_new && (operand->flags & Operand::kResult) != 0)) continue;
    Caller::Visit& visit = visit_of(caller, request.stream);
    if (parts_.recorder) {
      parts_.recorder->note_use(*storage, {nullptr, operand->slot, operand->flags | (is_new ? Operand::kResult : 0)});
    }
    const bool is_first_use = storage->last_operator != caller.serial;
    if (is_first_use && !open(caller, *storage, *operand, claim)) continue;
    if (is_first_use && !is_new && !visit.has_started) visit.inputs += storage->size;
    storage->has_left_home = storage->has_left_home || storage->home.handle != request.stream.handle;
    const bool writes = (operand->flags & Operand::kWrites) != 0;
    const bool is_in_ram = storage->points_to_twin || storage->is_spilled;
    any_is_in_ram = any_is_in_ram || is_in_ram;
    if (is_in_ram || claim != Claim::kNone || (writes && storage->twin)) {
      named.push_back({storage->shared_from_this(), is_first_use, writes, (operand->flags & Operand::kInPlace) != 0});
    }
  }

  if (any_is_in_ram && !is_only_for_its_address(claim)) bring_in(caller, named, request.stream, claim);
  for (const Named& each : named) {
    Storage& storage = *each.storage;
    if (storage.is_dead) continue;
    if (each.writes || claim != Claim::kNone) parts_.moves.discard_spare_copy(storage);
    if (claim == Claim::kCollective) storage.has_unknown_streams = true;
    if (claim == Claim::kCompares) parts_.comparisons.add(storage);
    if (claim == Claim::kForGood) fix(storage, reason);
    if (claim == Claim::kBrief || claim == Claim::kCollective) {
      ++storage.holds;
      caller.holds.push_back(
          {each.storage, caller.progress + (1 + kOperatorsInABriefClaim) * Caller::kProgressOfAnOperator});
    }
  }
  if (claim == Claim::kForGood && !named.empty()) parts_.bus.finish_moves();
  if (is_followed && !caller.visits.empty()) start_timing(caller, visit_of(caller, request.stream));
}

void OperatorSteps::finish(const Caller& caller, const std::vector<Caller::Open>& used, const Caller::Visit& visit,
                           const char* reason) {
  const auto for_each_open = [&](auto action) {
    for (const Caller::Open& each : used) {
      if (each.storage->home.device == visit.stream.device) action(each, *each.storage);
    }
  };
  Predictor::Step& step = step_;
  step.operands.clear();
  step.touched = 0;
  for_each_open([&](const Caller::Open& each, Storage& storage) {
    if (reason && !storage.is_dead) fix(storage, reason);
    if (!each.is_predicted || storage.is_dead || storage.fixed_by) return;
    step.operands.push_back({&storage, each.slot, each.writes});
    step.touched += storage.size;
  });

  const Costs::Kind kind = Costs::kind_of(caller.op.key, visit.inputs);
  if (visit.sample &&
      (visit.waits != parts_.bus.waits() || step.touched == 0 || parts_.bus.streams().may_be_capturing())) {
    parts_.bus.stopwatch().cancel(*visit.sample);
  } else if (visit.sample) {
    parts_.bus.stopwatch().stop(*visit.sample, [this, kind, touched = step.touched](Stopwatch::Reading time) {
      parts_.costs.note_operator(kind, touched, time.seconds);
    });
  }
  if (parts_.recorder) parts_.recorder->stop(visit);

  step.op = caller.op.key;
  step.skipped = caller.skipped;
  step.seconds = parts_.costs.seconds_of(kind, step.touched, step.skipped);
  step.rest = parts_.allocated.load(std::memory_order_relaxed);
  step.peak = std::max(step.rest, caller.peak);
  parts_.predictor.note_step(step);
  parts_.bus.advance(step.seconds);
  if (caller.op.kind != OperatorKind::kTakesAddress)
    parts_.comparisons.note_step(caller.op.kind != OperatorKind::kCopies);

  for_each_open([&](const Caller::Open& each, Storage& storage) {
    --storage.holds;
    if (--storage.operators > 0 || storage.is_dead || storage.fixed_by) return;
    if (!each.is_retained) {
      storage.is_dying = true;
    } else if (!parts_.registry.point(storage, storage.points_to_twin)) {
      parts_.moves.fix_taken(storage);
    }
    parts_.agenda.update(storage);
  });
}

Caller::Visit& OperatorSteps::visit_of(Caller& caller, StreamRef stream) {
  for (Caller::Visit& each : caller.visits) {
    if (each.stream.device == stream.device) return each;
  }
  caller.visits.push_back({stream, parts_.registry.next_number()});
  if (caller.serial == 0) caller.serial = caller.visits.back().number;
  if (parts_.recorder) parts_.recorder->note_operator(caller, caller.visits.back());
  return caller.visits.back();
}

// A block from before the operator may have been given to anybody, unless the framework says that it is new.
Storage* OperatorSteps::track(Caller& caller, const Operand& operand) {
  if (caller.fresh.empty()) return nullptr;
  const Framework& framework = parts_.registry.framework();
  const Address address{framework.address_of(operand.key)};
  const auto fresh = std::find_if(caller.fresh.rbegin(), caller.fresh.rend(),
                                  [&](const Caller::Fresh& each) { return each.address == address; });
  const bool is_said_to_be_new = (~operand.flags & (Operand::kResult | Operand::kWrites)) == 0;
  if (fresh == caller.fresh.rend() || !(fresh->is_in_operator || is_said_to_be_new)) return nullptr;
  const Caller::Fresh block = *fresh;
  caller.fresh.erase(std::next(fresh).base());
  void* owner = parts_.registry.find_at(address) ? nullptr : framework.track(operand.key, block.size);
  if (!owner) return nullptr;
  Storage& storage = parts_.registry.add(operand.key, {owner, framework.forget}, address, block.size, block.stream);
  storage.is_spilled = block.is_spilled;
  return &storage;
}

bool OperatorSteps::open(Caller& caller, Storage& storage, const Operand& operand, Claim claim) {
  parts_.agenda.remove(storage);
  if (++storage.operators == 1 && !parts_.registry.point(storage, storage.points_to_twin)) {
    --storage.operators;
    parts_.moves.fix_taken(storage);
    return false;
  }
  ++storage.holds;
  storage.last_operator = caller.serial;
  const bool is_predicted = (operand.flags & Operand::kInPlace) == 0 && !is_only_for_its_address(claim);
  caller.open.push_back(
      {storage.shared_from_this(), storage.owner, operand.slot, is_predicted, (operand.flags & Operand::kWrites) != 0});
  return true;
}

void OperatorSteps::bring_in(const Caller& caller, const std::vector<Named>& named, StreamRef stream, Claim claim) {
  const bool is_for_good = claim == Claim::kForGood;
  const bool passes_once = caller.op.kind == OperatorKind::kPassesOnce && !is_for_good;
  const auto is_free_to_move = [&](const Named& each) {
    const bool must_keep_its_address = each.storage->is_compared && caller.op.kind == OperatorKind::kCopies;
    return each.is_first_use && is_held_by_one(*each.storage) && !must_keep_its_address;
  };
  const auto is_wanted = [&](const Named& each) {
    return is_free_to_move(each) && (is_for_good || !each.is_fine_in_place);
  };

  Bytes missing = 0;
  for (const Named& each : named) {
    if (is_wanted(each) && !passes_once) leave_spilled_block(*each.storage);
    missing += is_wanted(each) && each.storage->is_away() ? each.storage->size : 0;
  }
  if (missing > 0 && !parts_.bus.streams().may_be_capturing()) {
    parts_.planner.note_shortage(stream, 0);
    parts_.evictor.prepare(excess(missing, parts_.planner.levels(stream).free), {});
  }
  for (const Named& each : named) {
    Storage& storage = *each.storage;
    if (!is_free_to_move(each) || !storage.is_away()) continue;
    if (is_wanted(each)) {
      if (!parts_.planner.fetch(storage, {}) && is_for_good && is_free_to_move(each) && storage.is_away()) {
        parts_.moves.fetch(storage, true);
      }
    } else if (caller.op.kind != OperatorKind::kCopies && parts_.planner.has_room_to_spare(storage)) {
      parts_.moves.fetch(storage);
    }
  }
  for (const Named& each : named) {
    if (is_free_to_move(each) && each.storage->is_arriving()) parts_.moves.settle(*each.storage);
  }
}

void OperatorSteps::leave_spilled_block(Storage& storage) {
  if (!storage.is_spilled || !storage.is_resident() || storage.born == 0 || !parts_.evictor.is_enabled() ||
      parts_.predictor.now() < storage.born + kAgeToLeaveASpilledBlock) {
    return;
  }
  const Bytes room = parts_.planner.levels(storage.home).free + parts_.evictor.evictable(0, storage.size);
  if (room >= storage.size && (storage.twin || parts_.supply.save(storage, true))) parts_.moves.drop(storage);
}

void OperatorSteps::fix(Storage& storage, const char* reason) {
  if (parts_.recorder && !storage.fixed_by) parts_.recorder->note_fixed(storage);
  parts_.moves.fix(storage, reason, true);
}

void OperatorSteps::start_timing(const Caller& caller, Caller::Visit& visit) {
  if (parts_.recorder) parts_.recorder->start(visit);
  if (std::exchange(visit.has_started, true) || !parts_.agenda.is_kept() || visit.inputs < kSmallestTimedInputs ||
      caller.op.kind == OperatorKind::kTakesAddress) {
    return;
  }
  const auto is_in_ram = [](const Caller::Open& each) { return each.storage->points_to_twin; };
  if (std::none_of(caller.open.begin(), caller.open.end(), is_in_ram) &&
      parts_.costs.should_time(Costs::kind_of(caller.op.key, visit.inputs))) {
    visit.sample = parts_.bus.stopwatch().start(visit.stream.handle);
    visit.waits = parts_.bus.waits();
  }
}

}  // namespace mmgp::paging
