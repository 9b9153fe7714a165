#include <stdint.h>

typedef void Task(const void *job, int64_t first, int64_t end);

// Runs the task over items 0 to count. `least` items are worth handing to another thread.
void in_parallel(Task *task, const void *job, int64_t count, int64_t least);
