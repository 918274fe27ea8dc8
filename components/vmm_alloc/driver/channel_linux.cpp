#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>
#include <system_error>

#include "components/vmm_alloc/driver/channel.h"

namespace mmgp::os {
namespace {

// An answer may have to wait for the device's lock, behind a synchronisation.
constexpr timeval kPatience{300, 0};

[[noreturn]] void fail(const char* step, int error = errno) {
  throw std::system_error(error == EAGAIN ? ETIMEDOUT : error, std::generic_category(), step);
}

template <class Call>
auto checked(const char* step, Call call) {
  for (;;) {
    const auto result = call();
    if (result >= 0) return result;
    if (errno != EINTR) fail(step);
  }
}

int number(FileHandle handle) { return static_cast<int>(handle); }
int number(const File& file) { return number(file.handle()); }

File new_socket() {
  return File(FileHandle{checked("socket", [] { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0); })});
}

void limit_waits(const File& socket) {
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    checked("setsockopt", [&] { return setsockopt(number(socket), SOL_SOCKET, option, &kPatience, sizeof kPatience); });
  }
}

// `call` is bind or connect. A leading zero puts the name in Linux's abstract namespace.
template <class Call>
void call_with_name(const char* step, Call call, const File& socket, const std::string& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const std::size_t size = offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, 100);
  checked(step,
          [&] { return call(number(socket), reinterpret_cast<sockaddr*>(&address), static_cast<socklen_t>(size)); });
}

struct Envelope {
  Envelope(void* message, std::size_t size) : part{message, size} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control;
    header.msg_controllen = sizeof control;
  }

  iovec part;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{};
};

}  // namespace

File::~File() {
  if (handle_ != kNoFile) close(number(handle_));
}

Channel Channel::connect(const std::string& name) {
  File socket = new_socket();
  limit_waits(socket);
  call_with_name("connect", ::connect, socket, name);
  return Channel(std::move(socket));
}

Channel::Channel(File socket) : socket_(std::move(socket)) {
  ucred peer{};
  socklen_t size = sizeof peer;
  checked("getsockopt", [&] { return getsockopt(number(socket_), SOL_SOCKET, SO_PEERCRED, &peer, &size); });
  if (peer.uid != geteuid()) fail("the other process is another user's", EACCES);
}

void Channel::send(const void* message, std::size_t size, FileHandle attached) const {
  Envelope envelope(const_cast<void*>(message), size);
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  const int file = number(attached);
  std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  if (attached == kNoFile) envelope.header.msg_controllen = 0;
  checked("send", [&] { return sendmsg(number(socket_), &envelope.header, MSG_NOSIGNAL); });
}

File Channel::receive(void* message, std::size_t size) const {
  Envelope envelope(message, size);
  const auto got = checked("receive", [&] { return recvmsg(number(socket_), &envelope.header, MSG_CMSG_CLOEXEC); });
  int number = -1;
  const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  if (rights && rights->cmsg_type == SCM_RIGHTS) std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  File file{FileHandle{number}};
  if (got == 0) fail("receive", ECONNRESET);
  if (envelope.header.msg_flags & MSG_CTRUNC) fail("receive", EMFILE);
  if (static_cast<std::size_t>(got) != size || (envelope.header.msg_flags & MSG_TRUNC)) fail("receive", EBADMSG);
  return file;
}

Listener::Listener(const std::string& name, std::function<void(const Channel&)> serve)
    : socket_(new_socket()), serve_(std::move(serve)) {
  call_with_name("bind", bind, socket_, name);
  checked("listen", [&] { return listen(number(socket_), SOMAXCONN); });
  thread_ = std::thread([this] { run(); });
}

Listener::~Listener() {
  shutdown(number(socket_), SHUT_RDWR);
  thread_.join();
}

void Listener::run() const {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);  // Signals are the application's.
  for (;;) {
    const int accepted = accept4(number(socket_), nullptr, nullptr, SOCK_CLOEXEC);
    if (accepted < 0) {
      if (errno == EINVAL || errno == EBADF || errno == ENOTSOCK) return;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));  // There may be no free descriptor for now.
      continue;
    }
    try {
      File socket{FileHandle{accepted}};
      limit_waits(socket);
      serve_(Channel(std::move(socket)));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the other side sees the connection end.
    }
  }
}

}  // namespace mmgp::os
