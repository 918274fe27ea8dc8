#include "components/vmm_alloc/core/device/sharing.h"

#include <cstdio>
#include <cstring>
#include <random>
#include <system_error>

#include "components/vmm_alloc/core/common/errors.h"

namespace mmgp {
namespace {

// PyTorch reads the first byte as a version, and so refuses a ticket with a clear error.
constexpr std::string_view kTicketMark = "\xffmmgp";
// The first version, which every release accepts.
constexpr std::string_view kTorchPlainMark = "\1c";

struct Ticket {
  char mark[8] = "\xffmmgp 1";  // It ends with the version of the three structures here.
  std::uint64_t server = 0;
  std::uint64_t secret = 0;
  std::int64_t device = 0;
  Address address{};
  Bytes size = 0;
};

// For the page that holds this byte of the block.
struct Request {
  Ticket ticket;
  Bytes offset = 0;
};

struct Reply {
  Bytes page_size = 0;
  Bytes offset = 0;  // Of that byte in the page.
  char refusal[256] = {};
};

std::uint64_t random_number() {
  std::random_device random;
  return std::uint64_t{random()} << 32 | random() | 1;
}

std::string name_of(std::uint64_t server) { return "mmgp-pages-" + std::to_string(server); }

Ticket read_ticket(std::string_view handle) {
  Ticket ticket;
  if (handle.size() != sizeof ticket || std::memcmp(handle.data(), ticket.mark, sizeof ticket.mark) != 0) {
    throw std::invalid_argument("a shared tensor's handle is damaged, or comes from another version of mmgp");
  }
  std::memcpy(&ticket, handle.data(), sizeof ticket);
  return ticket;
}

os::File ask(const Request& request, Reply& reply) {
  try {
    const os::Channel channel = os::Channel::connect(name_of(request.ticket.server));
    channel.send(&request, sizeof request);
    return channel.receive(&reply, sizeof reply);
  } catch (const std::system_error& error) {
    throw std::runtime_error(std::string("the process that shared a tensor cannot be reached (") + error.what() +
                             "). It must still be running, as the same user and in the same network namespace");
  }
}

}  // namespace

Sharing::Share Sharing::share(Address address) {
  const auto block = allocator_.block_at(address);
  if (!block) throw std::invalid_argument("only memory that this process allocated through mmgp can be shared");
  const int device = block->stream.device;
  if (block->container == BlockInfo::Container::kSegment) {
    IpcHandle handle{};
    Driver& driver = allocator_.driver();
    check(driver, driver.export_plain(device, block->whole.begin, &handle), "export an allocation");
    return {std::string(kTorchPlainMark).append(handle.data(), handle.size()), address - block->whole.begin};
  }
  Ticket ticket;
  ticket.server = start_serving();
  ticket.secret = allocator_.device(device).call(&SharedBlocks::mark_shared, address, random_number());
  ticket.device = device;
  ticket.address = address;
  ticket.size = block->range.size();
  return {std::string(reinterpret_cast<const char*>(&ticket), sizeof ticket), 0};
}

bool Sharing::is_ticket(std::string_view handle) {
  return handle.size() != sizeof(IpcHandle) && handle.substr(0, kTicketMark.size()) == kTicketMark;
}

Address Sharing::open(int device, std::string_view ticket) {
  Device& target = allocator_.device(device);
  Request request{read_ticket(ticket)};
  ForeignBlock block;
  do {
    Reply reply;
    const os::File file = ask(request, reply);
    if (file.handle() == kNoFile || reply.offset >= reply.page_size) {
      throw std::runtime_error("the process that shared a tensor says: " +
                               std::string(reply.refusal, strnlen(reply.refusal, sizeof reply.refusal)));
    }
    block.pages.emplace_back(allocator_.driver(), device, file.handle(), reply.page_size);
    if (request.offset == 0) block.lead = reply.offset;
    request.offset += reply.page_size - reply.offset;
  } while (request.offset < request.ticket.size);
  return target.call(&SharedBlocks::open_import, block);
}

std::uint64_t Sharing::start_serving() {
  const Lock lock(mutex_);
  if (!listener_) {
    server_ = random_number();
    listener_.emplace(name_of(server_), [this](const os::Channel& channel) { serve(channel); });
  }
  return server_;
}

void Sharing::serve(const os::Channel& channel) {
  Request request;
  channel.receive(&request, sizeof request);
  const Ticket& ticket = request.ticket;
  Reply reply;
  std::optional<Exports::Page> page;
  try {
    Device* device = allocator_.device_if_used(static_cast<int>(ticket.device));
    if (!device) throw std::invalid_argument("it has shared nothing on that device");
    page.emplace(device->exports().page_of(ticket.address, ticket.secret, request.offset));
    reply = {page->size, page->offset};
  } catch (const std::exception& error) {
    std::snprintf(reply.refusal, sizeof reply.refusal, "%s", error.what());
  }
  channel.send(&reply, sizeof reply, page ? page->file.handle() : kNoFile);
}

}  // namespace mmgp
