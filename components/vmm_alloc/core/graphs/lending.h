// Lends a graph's inputs to its pool as scratch space, from the point at which the graph has consumed them.
//
// An input guard is an owner of an input's block. When the guarded tensor is freed in a warm-up or a capture, the
// block is lent to that pass's pool. heap/loans.h accounts for the bytes themselves.
#pragma once

#include <map>

#include "components/vmm_alloc/core/pool/device_state.h"

namespace mmgp {

class Lending {
 public:
  explicit Lending(DeviceState& state) : state_(state) {}

  // Returns nothing unless `bytes` are the whole of a block that could be lent.
  std::optional<Serial> guard_input(Range bytes, StreamRef stream);
  // Lends the guarded block to the calling thread's warm-up or capture, if it can. The guard owns the block no longer,
  // so the caller must take one owner from the block whose address this returns.
  Address on_input_freed(Serial serial);
  // Closes the guard's loan, and returns false if there was none.
  bool end_guard(Serial serial);

  // These two concern the streams that record_stream has named for a block.
  bool has_other_streams(Address address);
  void wait_for_other_streams(Address address, StreamRef stream);
  // Returns the bytes behind a part of a block, in order. Each is named by the address that all its aliases share.
  std::vector<Range> backing(Range range);

  // Takes a freed block that is still lent. Its bytes go back to its pool when its loans are repaid.
  void keep_freed_lender(const Block& block);
  const std::map<Address, Block>& freed_lenders() const { return freed_lenders_; }
  // Ends the loans that nothing uses any more. The device must be idle.
  void repay_loans();

 private:
  struct InputGuard {
    Address address{};
    StreamRef stream;
    bool alive = true;  // After its tensor has been freed, a guard stays only if it led to a loan.
    bool ended = false;
  };

  bool lend(Address address, StreamRef hint);
  void close_loans_of(Address lender);

  DeviceState& state_;
  std::map<Serial, InputGuard> guards_;
  std::map<Address, Block> freed_lenders_;
  Serial last_serial_ = 0;
};

}  // namespace mmgp
