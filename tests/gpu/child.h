/* A fresh process for each use of the driver, which starts only once in a process. */
#ifndef TESTS_GPU_CHILD_H
#define TESTS_GPU_CHILD_H

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

/* The child's exit status, or 128 plus its signal. */
static inline int in_child(int (*work)(void *), void *argument) {
    pid_t child = fork();
    if (child == 0)
        exit(work(argument));
    int status = 0;
    if (child < 0 || waitpid(child, &status, 0) != child)
        abort();
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

#endif
