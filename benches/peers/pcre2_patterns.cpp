// PCRE2's JIT, while its patterns come and go. The script `pcre2` builds it with each allocator.
// Usage: PROGRAM WORK N, where the work is one of these:
//   compile  N times, compile a pattern, match it once and free it.
//   leak     One thread replaces a pattern N times, while two others match with it. It frees none.
//   count    The same, with the pattern in a shared_ptr.
//   replace  The same, and Exuvia frees each old pattern.
#define PCRE2_CODE_UNIT_WIDTH 8
#ifdef WITH_EXUVIA
#include <exuvia_pcre2.h>
#else
#include <pcre2.h>
#endif

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

constexpr auto BETWEEN_REPLACEMENTS = std::chrono::microseconds(100);
constexpr std::string_view SUBJECT = "key=12345";

static void expect(bool condition, const char* what) {
  if (!condition) fprintf(stderr, "%s failed\n", what), abort();
}

static pcre2_code* compile(long version) {
  const std::string pattern = "^([a-z]+)=(\\d+|v" + std::to_string(version) + ")$";
  int error;
  PCRE2_SIZE offset;
  pcre2_code* code = pcre2_compile(PCRE2_SPTR(pattern.data()), pattern.size(), 0, &error, &offset, nullptr);
  expect(code && pcre2_jit_compile(code, PCRE2_JIT_COMPLETE) == 0, "compiling");
  return code;
}

// Calls `step(match)` until it gives false, and counts the calls. It calls `match` with a pattern.
template <class Step>
static long matching(Step step) {
  pcre2_match_data* data = pcre2_match_data_create(3, nullptr);
  const auto match = [data](const pcre2_code* code) {
    expect(pcre2_match(code, PCRE2_SPTR(SUBJECT.data()), SUBJECT.size(), 0, 0, data, nullptr) == 3, "matching");
  };
  long steps = 1;
  while (step(match)) steps++;
  pcre2_match_data_free(data);
  return steps;
}

// Gives the matches of each thread, on average.
template <class Use, class Replace>
static long matching_while_replacing(long times, Use use, Replace replace) {
  alignas(128) static std::atomic<bool> is_over;
  const auto work = [use] { return matching([use](auto match) { return use(match), !is_over; }); };
  auto first = std::async(std::launch::async, work), second = std::async(std::launch::async, work);
  for (long version = 1; version <= times; version++) {
    replace(compile(version));
    std::this_thread::sleep_for(BETWEEN_REPLACEMENTS);
  }
  is_over = true;
  return (first.get() + second.get() + 1) / 2;
}

// Through a plain pointer, as a program does that has no count.
template <class Free>
static long matching_while_freeing(long times, Free free) {
  alignas(128) static std::atomic<pcre2_code*> current;
  current = compile(0);
  const auto use = [](auto match) { match(current.load(std::memory_order_acquire)); };
  return matching_while_replacing(times, use, [&](pcre2_code* next) { free(current.exchange(next)); });
}

int main(int argc, char** argv) {
  const std::string_view work = argc == 3 ? argv[1] : "";
  const long times = argc == 3 ? strtol(argv[2], nullptr, 10) : 0;
  // An allocator that sets itself up does so now.
  pcre2_code_free(compile(0));

  long steps;
  const auto start = std::chrono::steady_clock::now();
  if (work == "compile") {
    // No other thread has the pattern, so this is all that it takes with Exuvia too.
    steps = matching([times, version = 0L](auto match) mutable {
      pcre2_code* code = compile(version++);
      match(code);
      pcre2_code_free(code);
      return version < times;
    });
  } else if (work == "leak") {
    steps = matching_while_freeing(times, [](pcre2_code*) {});
  } else if (work == "count") {
    const auto counted = [](pcre2_code* code) { return std::shared_ptr<pcre2_code>(code, pcre2_code_free); };
    std::atomic<std::shared_ptr<pcre2_code>> current = counted(compile(0));
    const auto use = [&](auto match) { match(current.load(std::memory_order_acquire).get()); };
    steps = matching_while_replacing(times, use, [&](pcre2_code* next) { current = counted(next); });
#ifdef WITH_EXUVIA
  } else if (work == "replace") {
    steps = matching_while_freeing(times, [](pcre2_code* old) {
      expect(exuvia_pcre2_code_free(old) == EXUVIA_OK, "freeing");
    });
#endif
  } else {
    return fputs("usage: PROGRAM compile|leak|count|replace N\n", stderr), 2;
  }
  const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - start;

#ifdef WITH_EXUVIA
  exuvia_cache* cache;
  exuvia_stats stats;
  expect(exuvia_default_cache(nullptr, &cache) == EXUVIA_OK, "finding the cache");
  expect(exuvia_cache_stats(cache, &stats, sizeof stats) == EXUVIA_OK && stats.failed_cycles == 0, "a cycle");
  printf("bodies_freed %llu\n", static_cast<unsigned long long>(stats.freed));
#endif
  printf("step_ns %.2f\n%ld\n", took.count() / static_cast<double>(steps), times);
}
