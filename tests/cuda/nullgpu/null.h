/* A null H100: stand-ins for CUDA, cuBLAS, cuDNN and NCCL under which torch runs all of its host
   code, and no kernel runs. docs/internals/testing.md says what that shows.

   A function declares its arguments only up to the last one that it reads, which the C calling
   convention allows. One that is not written out here returns success: see build.py. */
#define _GNU_SOURCE
#include <driver_types.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SUCCESS 0 /* in every one of these libraries */

/* Tests read these through ctypes. */
extern long null_launches, null_syncs, null_copies, null_nccl, null_replays;

typedef void *Stream;

/* device.c */
extern __thread int current_device;
void *new_handle(void);

/* streams.c */
bool enqueue(Stream stream, long *counter);
int wait_on_host(void);
void log_nccl(Stream stream, const char *calls);

#define RETURNS_HANDLE(name) \
  int name(void **handle) { *handle = new_handle(); return SUCCESS; }
#define RETURNS_INT(name, value) \
  int name(int *result) { *result = (value); return SUCCESS; }
#define RETURNS_TEXT(name) \
  const char *name(void) { return "an error on the null GPU"; }
