// Serves calls of csrc/cpu/'s functions over standard input and output, for tests/aarch64/__init__.py.
// A request is a list of byte strings: the function's name, its struct, the addresses that the buffers have
// in the caller, and the buffers. The reply is a byte of status, and the buffers.

#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <vector>

using Bytes = std::vector<char>;

static uint64_t read_number() {
  uint64_t number = 0;  // also at the end of the input
  return std::fread(&number, sizeof number, 1, stdin) ? number : 0;
}

int main() {
  while (const uint64_t count = read_number()) {
    std::vector<Bytes> parts(count);
    for (Bytes& part : parts) {
      part.resize(read_number());
      if (std::fread(part.data(), 1, part.size(), stdin) != part.size()) return 1;
    }
    auto* words = reinterpret_cast<uint64_t*>(parts[1].data());
    const auto* addresses = reinterpret_cast<const uint64_t*>(parts[2].data());
    for (uint64_t* word = words; word < words + parts[1].size() / sizeof *word; ++word) {
      for (uint64_t i = 3; i < count; ++i) {
        if (const uint64_t offset = *word - addresses[i - 3]; offset < parts[i].size()) {
          *word = uint64_t(parts[i].data() + offset);
          break;
        }
      }
    }
    std::putchar(reinterpret_cast<int (*)(void*)>(dlsym(RTLD_DEFAULT, parts[0].data()))(words));
    for (uint64_t i = 3; i < count; ++i) std::fwrite(parts[i].data(), 1, parts[i].size(), stdout);
    std::fflush(stdout);
  }
}
