/* AddressSanitizer's interface, as no-ops in a build without it. */
#ifndef FOVEA_SIM_SANITIZER_H
#define FOVEA_SIM_SANITIZER_H

#if defined(__has_feature) && !defined(__SANITIZE_ADDRESS__)
#if __has_feature(address_sanitizer)
#define __SANITIZE_ADDRESS__ 1
#endif
#endif

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define POISON __asan_poison_memory_region
#define UNPOISON __asan_unpoison_memory_region
#define START_SWITCH __sanitizer_start_switch_fiber
#define FINISH_SWITCH __sanitizer_finish_switch_fiber
#else
#define POISON(start, bytes) ((void)(start), (void)(bytes))
#define UNPOISON(start, bytes) ((void)(start), (void)(bytes))
#define START_SWITCH(frames, stack, bytes) ((void)(frames), (void)(stack), (void)(bytes))
#define FINISH_SWITCH(frames, stack, bytes) ((void)(frames), (void)(stack), (void)(bytes))
#endif

#endif
