// Defines the symbols that GCC's output needs and that the libstdc++ of PyTorch's oldest supported systems lacks. Only
// the libraries that Bazel builds link this file, since only they run on another machine than the one that built them.
// It is compiled as C++17, so its call of `str` uses the old overload.
#include <cxxabi.h>

#include <exception>
#include <new>
#include <sstream>

namespace mmgp::old_runtime {

[[noreturn]] void call_terminate(void* exception) noexcept __asm__("__cxa_call_terminate");
[[noreturn]] void throw_bad_array_new_length() __asm__("_ZSt28__throw_bad_array_new_lengthv");
std::string text_of(const std::stringbuf* buffer) __asm__(
    "_ZNKRSt7__cxx1115basic_stringbufIcSt11char_traitsIcESaIcEE3strEv");

void call_terminate(void* exception) noexcept {
  if (exception) abi::__cxa_begin_catch(exception);
  std::terminate();
}

void throw_bad_array_new_length() { throw std::bad_array_new_length(); }

std::string text_of(const std::stringbuf* buffer) { return buffer->str(); }

}  // namespace mmgp::old_runtime

#if _GLIBCXX_RELEASE >= 13
template void std::basic_string<char>::_M_replace_cold(char*, size_type, const char*, size_type, size_type);
#endif
