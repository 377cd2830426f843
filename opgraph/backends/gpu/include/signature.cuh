// Spells a kernel's parameters as integers, so that the compiler itself tells the launcher what they are.
#pragma once

#include "opgraph.cuh"

namespace og::signature {

template <class T> constexpr char kind = is_same<T, bool>         ? 'b'
                                         : is_same<T, bf16>       ? 'E'
                                         : is_same<T, ErrorFlag>  ? '!'
                                         : is_float<T>            ? 'f'
                                         : is_signed_integer<T>   ? 'i'
                                         : is_unsigned_integer<T> ? 'u'
                                                                  : 'V';

// parameters.py decodes these. For a pointer the size is the alignment, which for a number is the same.
constexpr int pointer = 1 << 24, constant = 1 << 25;
template <class T> constexpr int code = kind<T> << 16 | sizeof(T);
template <class T> constexpr int code<T*> = pointer | kind<T> << 16 | alignof(T);
template <class T> constexpr int code<const T*> = constant | code<T*>;
template <class T> constexpr int code<volatile T*> = code<T*>;
template <class T> constexpr int code<const volatile T*> = code<const T*>;
template <> inline constexpr int code<void*> = pointer | 'V' << 16 | 1;

template <int... Codes> struct List {};
template <class... Parameters> __device__ List<code<Parameters>...> of(void (*kernel)(Parameters...));

// The mangled name of `spell<decltype(of(&kernel))>` holds the codes.
template <class List> __global__ void spell() {}

}  // namespace og::signature
