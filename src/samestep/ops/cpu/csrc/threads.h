// Tasks on torch's own OpenMP threads. A second pool would spin against the first.
#pragma once

#include "vectors.h"

// GOMP_parallel, which every OpenMP runtime has. Without it there is one thread.
static void (*run_on_team)(void (*)(void*), void*, unsigned threads, unsigned flags);

EXPORTED void use_openmp(decltype(run_on_team) entry) { run_on_team = entry; }

// The threads that a kernel of about this many multiply-adds repays.
inline Index threads_for(Index work, Index threads) { return run_on_team && work >= 1 << 15 ? threads : 1; }

// Call `task(index)` for each index below `count`. No result may depend on which thread takes which.
template <class Task>
void for_each_task(Index count, Index threads, Task task) {
  struct Queue {
    Task& task;
    Index count, next;
  } queue{task, count, 0};
  auto work = [](void* shared) {
    Queue& queue = *(Queue*)shared;
    for (Index index; (index = __atomic_fetch_add(&queue.next, 1, __ATOMIC_RELAXED)) < queue.count;) queue.task(index);
  };
  if (threads > 1 && count > 1)
    run_on_team(work, &queue, threads, 0);
  else
    work(&queue);
}
