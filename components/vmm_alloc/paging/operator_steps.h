// Takes one device's storages through an operator: it holds them, brings them in, and afterwards learns from their use.
#pragma once

#include "components/vmm_alloc/paging/device_parts.h"

namespace mmgp::paging {

class OperatorSteps {
 public:
  // The operands that one call names, and what the operator may do with their addresses.
  struct Request {
    StreamRef stream;
    const Operand* operands;
    std::size_t count;
    Claim claim;
    const char* reason;  // Why the claim is for good.
  };

  explicit OperatorSteps(DeviceParts& parts) : parts_(parts) {}

  void use(Caller& caller, const Request& request, bool tracks_new_storages);
  // Ends the operator's visit. With a `reason`, all that it has used is fixed in place.
  void finish(const Caller& caller, const std::vector<Caller::Open>& used, const Caller::Visit& visit,
              const char* reason);

 private:
  // A storage that the present call has named.
  struct Named {
    std::shared_ptr<Storage> storage;
    bool is_first_use;
    bool writes;
    bool is_fine_in_place;
  };

  Caller::Visit& visit_of(Caller& caller, StreamRef stream);
  Storage* track(Caller& caller, const Operand& operand);
  bool open(Caller& caller, Storage& storage, const Operand& operand, Claim claim);
  void bring_in(const Caller& caller, const std::vector<Named>& named, StreamRef stream, Claim claim);
  void leave_spilled_block(Storage& storage);
  void fix(Storage& storage, const char* reason);
  void start_timing(const Caller& caller, Caller::Visit& visit);

  DeviceParts& parts_;
  Predictor::Step step_;
};

}  // namespace mmgp::paging
