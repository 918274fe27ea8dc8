#pragma once
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
inline int tune_epoch = 1;
#define TUNE(name, value)                                               \
  ([] {                                                                 \
    static int e = 0;                                                   \
    static double v;                                                    \
    if (e != tune_epoch) {                                              \
      e = tune_epoch;                                                   \
      v = std::getenv(#name) ? std::atof(std::getenv(#name)) : (value); \
    }                                                                   \
    return v;                                                           \
  }())
struct ProfSlot {
  double s = 0;
  long n = 0;
};
inline std::map<std::string, ProfSlot>& prof_all() {
  static auto* a = new std::map<std::string, ProfSlot>;
  return *a;
}
struct ProfT {
  ProfSlot& p;
  std::chrono::steady_clock::time_point t = std::chrono::steady_clock::now();
  ~ProfT() {
    p.s += std::chrono::duration<double>(std::chrono::steady_clock::now() - t).count();
    ++p.n;
  }
};
#define PROF(name)                                \
  static ProfSlot& prof_slot_ = prof_all()[name]; \
  ProfT prof_t_ { prof_slot_ }
extern "C" __attribute__((visibility("default"), used)) inline void mmgp_prof_dump(int show) {
  ++tune_epoch;
  for (auto& [k, v] : prof_all()) {
    if (show && v.s > 0.004) std::printf("%s %.3f/%ld ", k.c_str(), v.s, v.n);
    v = {};
  }
  if (show) std::printf("\n");
  std::fflush(stdout);
}
