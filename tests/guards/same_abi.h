// Decides whether the type that Python declares for a value can stand for the type that C declares.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

template <class C, class Python>
struct SameAbi;

template <class C, class Python>
constexpr bool same_abi() {
  if constexpr (std::is_same_v<Python, void*>) {
    return std::is_pointer_v<C>;
  } else if constexpr (std::is_pointer_v<C> && std::is_pointer_v<Python>) {
    return SameAbi<std::remove_const_t<std::remove_pointer_t<C>>, std::remove_pointer_t<Python>>::value;
  } else if constexpr (std::is_enum_v<C> && std::is_same_v<Python, std::int32_t>) {
    // Python raises an exception for a failure only if it declares the result as abi.Result.
    return sizeof(C) == sizeof(Python) && !std::is_same_v<C, mmgp_result>;
  } else {
    return std::is_same_v<C, Python>;
  }
}

template <class C, class Python>
struct SameAbi : std::bool_constant<same_abi<C, Python>()> {};

template <class CResult, class... CParameters, class PythonResult, class... PythonParameters>
struct SameAbi<CResult(CParameters...), PythonResult(PythonParameters...)> {
  static constexpr bool value = [] {
    if constexpr (sizeof...(CParameters) == sizeof...(PythonParameters)) {
      return same_abi<CResult, PythonResult>() && (same_abi<CParameters, PythonParameters>() && ...);
    }
    return false;
  }();
};
