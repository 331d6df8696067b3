// The first write to each page of a fresh output traps into the kernel, which can take as long as the scan.
#pragma once

#include <cstdint>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace fastcrop {

// Asks for the 2 MB pages that lie wholly inside an output. It is only advice, as NumPy gives too.
inline void prefer_huge_pages([[maybe_unused]] void* output, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t first = (uintptr_t(output) + kPage - 1) / kPage * kPage,
                  end = (uintptr_t(output) + bytes) / kPage * kPage;
  if (output && first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace fastcrop
