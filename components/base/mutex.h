// A mutex whose rules clang checks. scripts/tidy.py runs that check, and other compilers ignore the annotations.
#pragma once

#include <mutex>

#ifdef __clang__
#define MMGP_LOCK_RULE(rule) __attribute__((rule))
#else
#define MMGP_LOCK_RULE(rule)
#endif

// This member may be used only while the mutex is held.
#define MMGP_GUARDED_BY(mutex) MMGP_LOCK_RULE(guarded_by(mutex))
// The caller of this function must hold the mutex, or must not hold it.
#define MMGP_REQUIRES(...) MMGP_LOCK_RULE(requires_capability(__VA_ARGS__))
#define MMGP_EXCLUDES(...) MMGP_LOCK_RULE(locks_excluded(__VA_ARGS__))
// This function returns with the mutex held, or with it released.
#define MMGP_ACQUIRE(...) MMGP_LOCK_RULE(acquire_capability(__VA_ARGS__))
#define MMGP_RELEASE(...) MMGP_LOCK_RULE(release_capability(__VA_ARGS__))
// This function is not checked. Its comment says why it is right.
#define MMGP_UNCHECKED_LOCKS MMGP_LOCK_RULE(no_thread_safety_analysis)

namespace mmgp {

class MMGP_LOCK_RULE(capability("mutex")) Mutex {
 public:
  void lock() MMGP_ACQUIRE() { mutex_.lock(); }
  void unlock() MMGP_RELEASE() { mutex_.unlock(); }
  bool try_lock() MMGP_LOCK_RULE(try_acquire_capability(true)) { return mutex_.try_lock(); }

 private:
  std::mutex mutex_;
};

// Holds a mutex until the end of its scope, apart from the time between `unlock` and `lock`.
class MMGP_LOCK_RULE(scoped_lockable) Lock {
 public:
  explicit Lock(Mutex& mutex) MMGP_ACQUIRE(mutex) : mutex_(mutex) { mutex_.lock(); }
  ~Lock() MMGP_RELEASE() {
    if (is_held_) mutex_.unlock();
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  void unlock() MMGP_RELEASE() {
    is_held_ = false;
    mutex_.unlock();
  }
  void lock() MMGP_ACQUIRE() {
    mutex_.lock();
    is_held_ = true;
  }

 private:
  Mutex& mutex_;
  bool is_held_ = true;
};

}  // namespace mmgp
