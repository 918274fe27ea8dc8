#include "components/vmm_alloc/paging/planner/agenda.h"

namespace mmgp::paging {
namespace {

constexpr Tick kLeastTicksBetweenRefreshes = 8;

NextUse place_of(const Storage& storage, NextUse next) {
  return storage.is_away() && !next.is_worth_a_fetch ? NextUse{} : next;
}

}  // namespace

void Agenda::set_kept(bool is_kept) {
  if (is_kept_.exchange(is_kept) == is_kept) return;
  for (const auto& storage : registry_.all_on(device_)) update(*storage);
}

void Agenda::update(Storage& storage) {
  remove(storage);
  if (is_kept_ && storage.holds == 0 && !storage.is_compared && !storage.fixed_by && !storage.is_dying &&
      !storage.is_dead) {
    storage.next = place_of(storage, predictor_.next_use(storage));
    insert(storage);
  }
}

void Agenda::remove(Storage& storage) {
  if (!storage.queue) return;
  if (storage.queue == &in_vram_) bytes_in_vram_ -= storage.size;
  if (storage.is_queued_as_arriving) bytes_arriving_ -= storage.size;
  std::exchange(storage.queue, nullptr)->erase(storage.in_queue);
}

bool Agenda::refresh(Tick oldest) {
  const Tick age = predictor_.now() - refreshed_at_;
  if (age < (version_ == predictor_.version() ? oldest : kLeastTicksBetweenRefreshes)) return false;
  refreshed_at_ = predictor_.now();
  version_ = predictor_.version();
  changed_.clear();
  for (const Queue* queue : {&in_vram_, &away_}) {
    for (Storage* storage : *queue) {
      const NextUse next = place_of(*storage, predictor_.next_use(*storage));
      if (next.due != storage->next.due || next.is_worth_a_fetch != storage->next.is_worth_a_fetch) {
        changed_.push_back(storage);
      }
    }
  }
  for (Storage* storage : changed_) update(*storage);
  return true;
}

void Agenda::insert(Storage& storage) {
  storage.queue = storage.is_away() ? &away_ : &in_vram_;
  storage.in_queue = storage.queue->insert(&storage).first;
  if (!storage.is_away()) bytes_in_vram_ += storage.size;
  storage.is_queued_as_arriving = storage.is_arriving();
  if (storage.is_queued_as_arriving) bytes_arriving_ += storage.size;
}

}  // namespace mmgp::paging
