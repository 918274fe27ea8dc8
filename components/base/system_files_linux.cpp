#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <map>
#include <mutex>

#include "components/base/system_files.h"

namespace mmgp::os {
namespace {

class Files {
 public:
  std::string read(const std::string& path, FileKind kind) {
    const int fresh = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (fresh < 0 && errno != EMFILE && errno != ENFILE) return {};
    std::string text = fresh < 0 ? "" : text_of(fresh);
    // In a forked child, a thread that no longer exists may hold the lock.
    std::unique_lock lock(mutex_, std::defer_lock);
    if (getpid() == process_) lock.lock();
    if (Kept* kept = lock ? &kept_[path] : nullptr) {
      if (fresh < 0) return kept->is_open() ? text_of(kept->file) : kept->text;
      kept->text = text;
      if (kind == FileKind::kGauge && !kept->is_open() && fstat(fresh, &kept->identity) == 0) {
        kept->file = fresh;
        return text;
      }
    }
    if (fresh >= 0) close(fresh);
    return text;
  }

 private:
  struct Kept {
    // The application may have closed every descriptor, and got this number for another file.
    bool is_open() const {
      struct stat now{};
      return file >= 0 && fstat(file, &now) == 0 && now.st_dev == identity.st_dev && now.st_ino == identity.st_ino;
    }

    std::string text;
    int file = -1;
    struct stat identity{};
  };

  static std::string text_of(int file) {
    std::string text;
    std::array<char, 4096> part{};
    for (ssize_t size = 0; (size = pread(file, part.data(), part.size(), static_cast<off_t>(text.size()))) > 0;) {
      text.append(part.data(), static_cast<std::size_t>(size));
    }
    return text;
  }

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::map<std::string, Kept> kept_;
};

}  // namespace

std::istringstream read_system_file(const std::string& path, FileKind kind) {
  static auto* const files = new Files;  // Tensors may outlive the statics.
  return std::istringstream(files->read(path, kind));
}

}  // namespace mmgp::os
