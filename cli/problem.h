/* A problem with random inputs on a device, ready to run. */
#ifndef FOVEA_CLI_PROBLEM_H
#define FOVEA_CLI_PROBLEM_H

#include "options.h"
#include "reference/accuracy.h"

/* A call of each pass. `backward.forward` points at `forward`. */
typedef struct {
    fovea_attention_args forward;
    fovea_backward_args backward;
} passes;

/* An array on the host, and its copy on the device. On the CPU they are one. */
typedef struct {
    void *host, *device;
    uint64_t bytes;
} block;

typedef struct {
    options options;
    passes host, device; /* the same, with the pointers of either side */
    fovea_plan plan;     /* of the pass that the options name */
    block blocks[20];
    int block_count;
} problem;

/* Returns the library's refusal, before anything is allocated. Exits on any other failure. */
fovea_status create_problem(problem *p, const options *o);
void destroy_problem(problem *p);

/* Starts the pass that the options name. */
void run_problem(const problem *p);

/* Runs it, after the forward pass if it needs that, and compares as many rows with the reference as take
 * about `budget` multiplications. */
verdict run_and_judge(const problem *p, double budget);

#endif
