#include "races.h"

#include <stdio.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

namespace races {
namespace {

using Clock = std::vector<int>;  // for each thread of the cluster, its latest time that is known here

struct Event {
  int thread, time;
};
struct History {
  Event write;
  std::vector<Event> reads;  // since the write
};

std::vector<Clock> clocks;
std::unordered_map<const void*, Clock> tokens;
std::vector<History> words;
const char* memory;
int current, cluster_threads;
bool found;

void merge(Clock& into, const Clock& from) {
  into.resize(cluster_threads);
  for (size_t i = 0; i < from.size(); i++) into[i] = std::max(into[i], from[i]);
}

void require_order(const Event& earlier, const char* hazard, size_t word) {
  if (found || earlier.time <= clocks[current][earlier.thread]) return;
  found = true;
  fprintf(stderr, "%s: threads %d and %d of a cluster, at byte %zu\n", hazard, earlier.thread,
          current % cluster_threads, 4 * word);
}

}  // namespace

void start(int threads, int per_cluster, const char* shared, size_t bytes) {
  clocks.assign(threads, Clock(per_cluster));
  for (int thread = 0; thread < threads; thread++) clocks[thread][thread % per_cluster] = 1;
  words.assign(bytes / 4, {});
  tokens.clear();
  memory = shared, cluster_threads = per_cluster, found = false;
}

void switch_to(int thread) { current = thread; }

void access(const void* address, size_t bytes, bool writes) {
  const size_t offset = size_t(address) - size_t(memory);
  if (offset >= 4 * words.size()) return;
  const Event now = {current % cluster_threads, clocks[current][current % cluster_threads]};
  for (size_t word = offset / 4; 4 * word < offset + bytes; word++) {
    auto& [write, reads] = words.at(word);
    require_order(write, writes ? "write after write" : "read after write", word);
    if (writes) {
      for (const Event& read : reads) require_order(read, "write after read", word);
      write = now, reads.clear();
    } else {
      const auto own =
          std::find_if(reads.begin(), reads.end(), [&](Event e) { return e.thread == now.thread; });
      (own == reads.end() ? reads.emplace_back() : *own) = now;
    }
  }
}

void release(const void* token) {
  merge(tokens[token], clocks[current]);
  clocks[current][current % cluster_threads]++;
}

void acquire(const void* token) { merge(clocks[current], tokens[token]); }

bool finish() {
  words.clear();
  return found;
}

}  // namespace races

#define HOOKS(bytes)                                                               \
  void __tsan_read##bytes(void* address) { races::access(address, bytes, false); } \
  void __tsan_write##bytes(void* address) { races::access(address, bytes, true); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16) void __tsan_read_range(void* address, size_t bytes) {
  races::access(address, bytes, false);
}
void __tsan_write_range(void* address, size_t bytes) { races::access(address, bytes, true); }
void __tsan_init() {}
}
