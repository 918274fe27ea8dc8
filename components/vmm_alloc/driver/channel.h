// Messages, with open files attached, between processes of one user on one machine. Failures are std::system_error.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <thread>
#include <utility>

#include "components/vmm_alloc/driver/driver.h"

namespace mmgp::os {

class File {
 public:
  explicit File(FileHandle handle = kNoFile) : handle_(handle) {}
  File(File&& other) noexcept : handle_(std::exchange(other.handle_, kNoFile)) {}
  File& operator=(File&&) = delete;
  ~File();

  FileHandle handle() const { return handle_; }

 private:
  FileHandle handle_;
};

// No call waits for ever for the other side.
class Channel {
 public:
  static Channel connect(const std::string& name);
  // Throws if another user is at the other end.
  explicit Channel(File socket);

  void send(const void* message, std::size_t size, FileHandle attached = kNoFile) const;
  // Receives a message of exactly `size` bytes, and returns the file that came with it, if any.
  File receive(void* message, std::size_t size) const;

 private:
  File socket_;
};

// Calls `serve` for each connection in turn, on a thread of its own. An exception there only ends that connection. The
// name is not in the file system, so a crash leaves nothing behind.
class Listener {
 public:
  Listener(const std::string& name, std::function<void(const Channel&)> serve);
  ~Listener();
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

 private:
  void run() const;

  File socket_;
  std::function<void(const Channel&)> serve_;
  std::thread thread_;
};

}  // namespace mmgp::os
