// Makes system calls while signals arrive, and fails unless each gives what it gives without a tracer.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/un.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))

static int period_microseconds = 500;
static int rounds;
static volatile sig_atomic_t handled;
static volatile sig_atomic_t last_value;

static void fail(const char *condition, int line) {
    printf("line %d: %s: %m\n", line, condition);
    exit(1);
}

static void count(int signal, siginfo_t *info, void *context) {
    handled++;
    last_value = info->si_code == SI_TIMER ? info->si_value.sival_int : -1;
}

static void handle(int signal, int flags) {
    struct sigaction action = {.sa_sigaction = count, .sa_flags = SA_SIGINFO | flags};
    CHECK(sigaction(signal, &action, NULL) == 0);
}

static timer_t start_timer(int signal) {
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal, .sigev_value.sival_int = 42};
    struct timespec period = {0, period_microseconds * 1000L};
    timer_t timer;
    CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
    CHECK(timer_settime(timer, 0, &(struct itimerspec){period, period}, NULL) == 0);
    return timer;
}

static int status_of(pid_t child, int options) {
    int status;
    while (waitpid(child, &status, options) != child) CHECK(errno == EINTR);
    return status;
}

// None of these calls waits, so none may fail, even when it is made twice with the same arguments.
static void *work(void *name) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int datagrams = socket(AF_INET, SOCK_DGRAM, 0);
    CHECK(bind(datagrams, (void *)&address, length) == 0 && getsockname(datagrams, (void *)&address, &length) == 0);
    char byte = 0;
    struct msghdr message = {&address, length, &(struct iovec){&byte, 1}, 1};
    for (int round = 0; round < rounds; round++) {
        CHECK(mkdir(name, 0700) == 0 && rename(name, name) == 0 && rmdir(name) == 0);
        CHECK(close(open(name, O_CREAT | O_EXCL | O_WRONLY, 0600)) == 0);
        for (int again = 0; again < 4; again++) CHECK(close(open(name, O_RDONLY)) == 0);
        CHECK(chmod(name, 0700) == 0 && truncate(name, 1) == 0 && unlink(name) == 0);
        CHECK(symlink("nowhere", name) == 0 && execl(name, name, NULL) == -1 && errno == ENOENT && unlink(name) == 0);
        for (int again = 0; again < 2; again++) CHECK(connect(datagrams, (void *)&address, length) == 0);
        for (int again = 0; again < 2; again++) CHECK(sendto(datagrams, &byte, 1, 0, (void *)&address, length) == 1);
        for (int again = 0; again < 2; again++) CHECK(sendmsg(datagrams, &message, 0) == 1);
        int received = 0;
        while (recv(datagrams, &byte, 1, MSG_DONTWAIT) == 1) received++;
        CHECK(received == 4);
        CHECK(signal(SIGTTIN, SIG_DFL) != SIG_ERR);
    }
    close(datagrams);
    return NULL;
}

static void work_until_signalled(void) {
    do work("file"); while (handled < 20);
}

static void with_timer(void) {
    handle(SIGALRM, 0);
    start_timer(SIGALRM);
    work_until_signalled();
}

static void with_restarting_timer(void) {
    handle(SIGRTMIN, SA_RESTART);
    start_timer(SIGRTMIN);
    work_until_signalled();
}

static void *work_once_signalled(void *name) {
    while (!handled) usleep(1000);
    return work(name);
}

// One thread is older than the handler and one is younger. Only they take the signal.
static void in_threads(void) {
    pthread_t older, younger;
    CHECK(pthread_create(&older, NULL, work_once_signalled, "older") == 0);
    handle(SIGTERM, 0);
    start_timer(SIGTERM);
    CHECK(pthread_create(&younger, NULL, work_once_signalled, "younger") == 0);
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    CHECK(pthread_join(older, NULL) == 0 && pthread_join(younger, NULL) == 0);
}

static void in_a_child_that_is_killed(void) {
    handle(SIGINT, 0);
    pid_t child = fork();
    if (child == 0) {
        work_until_signalled();
        exit(0);
    }
    int status;
    while (waitpid(child, &status, WNOHANG) == 0) {
        CHECK(kill(child, SIGINT) == 0);
        usleep(period_microseconds);
    }
    CHECK(status == 0);
}

static void waits_are_interrupted(void) {
    handle(SIGRTMIN, 0);
    start_timer(SIGRTMIN);
    CHECK(mkfifo("fifo", 0600) == 0);
    for (int again = 0; again < 5; again++) CHECK(open("fifo", O_RDONLY) == -1 && errno == EINTR && last_value == 42);
    CHECK(unlink("fifo") == 0);

    struct sockaddr_un address = {AF_UNIX, "socket"};
    int server = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(bind(server, (void *)&address, sizeof address) == 0 && listen(server, 0) == 0);
    CHECK(connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, sizeof address) == 0);
    CHECK(connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, sizeof address) == -1 && errno == EINTR);
    CHECK(unlink("socket") == 0);

    int pair[2];
    char byte = 0;
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) == 0);
    CHECK(read(pair[0], &byte, 1) == -1 && errno == EINTR);
    while (send(pair[0], &byte, 1, MSG_DONTWAIT) == 1) {}
    CHECK(send(pair[0], &byte, 1, 0) == -1 && errno == EINTR);
    CHECK(sendmsg(pair[0], &(struct msghdr){NULL, 0, &(struct iovec){&byte, 1}, 1}, 0) == -1 && errno == EINTR);
}

// Returns once the process sleeps in a system call, and has done so for a while.
static void wait_until_asleep(pid_t process) {
    char path[64], state;
    sprintf(path, "/proc/%d/stat", process);
    for (int seen = 0; seen < 20; seen = state == 'S' ? seen + 1 : 0) {
        usleep(period_microseconds);
        FILE *file = fopen(path, "r");
        CHECK(file && fscanf(file, "%*d %*s %c", &state) == 1 && fclose(file) == 0);
    }
}

static void one_signal_ends_a_wait(void) {
    CHECK(mkfifo("fifo", 0600) == 0);
    handle(SIGQUIT, 0);
    pid_t child = fork();
    if (child == 0) exit(!(open("fifo", O_RDONLY) == -1 && errno == EINTR && handled == 1));
    wait_until_asleep(child);
    CHECK(kill(child, SIGQUIT) == 0 && status_of(child, 0) == 0 && unlink("fifo") == 0);
}

static void a_restarted_wait_goes_on(void) {
    CHECK(mkfifo("fifo", 0600) == 0);
    handle(SIGPROF, 0);
    handle(SIGALRM, SA_RESTART);
    pid_t child = fork();
    if (child == 0) exit(!(open("fifo", O_RDONLY) >= 0 && handled == 1));
    wait_until_asleep(child);
    CHECK(kill(child, SIGALRM) == 0);
    wait_until_asleep(child);
    CHECK(open("fifo", O_WRONLY) >= 0 && status_of(child, 0) == 0 && unlink("fifo") == 0);
}

static void ignored_signals_wake_nothing(void) {
    static char buffer[1 << 19];
    int data[2], events[2];
    CHECK(pipe(data) == 0 && pipe(events) == 0);
    handle(SIGALRM, 0);
    pid_t child = fork();
    if (child == 0) {
        int poller = epoll_create1(0);
        struct epoll_event event = {EPOLLIN};
        CHECK(epoll_ctl(poller, EPOLL_CTL_ADD, events[0], &event) == 0 && epoll_wait(poller, &event, 1, -1) == 1);
        for (size_t index = 0; index < sizeof buffer; index++) buffer[index] = index % 251;
        size_t quarter = sizeof buffer / 4;
        struct iovec parts[] = {{buffer + 2 * quarter, 10}, {buffer + 2 * quarter + 10, 2 * quarter - 10}};
        CHECK(write(data[1], buffer, 2 * quarter) == 2 * quarter && writev(data[1], parts, 2) == 2 * quarter);
        exit(0);
    }
    close(data[1]);
    wait_until_asleep(child);
    CHECK(kill(child, SIGCHLD) == 0);
    wait_until_asleep(child);
    CHECK(write(events[1], "", 1) == 1);
    for (size_t total = 0; total < sizeof buffer;) {
        if (total < sizeof buffer / 4 * 3) wait_until_asleep(child);
        CHECK(kill(child, SIGWINCH) == 0);
        ssize_t length = read(data[0], buffer, sizeof buffer);
        CHECK(length > 0);
        for (ssize_t index = 0; index < length; index++) CHECK(buffer[index] == (char)(total++ % 251));
    }
    CHECK(status_of(child, 0) == 0);
}

static int to_poller[2], from_writer[2];
static char written[1 << 18];
static _Atomic pid_t poller_id, writer_id;

static void *poll_once(void *unused) {
    int poller = epoll_create1(0);
    struct epoll_event event = {EPOLLIN};
    poller_id = gettid();
    CHECK(epoll_ctl(poller, EPOLL_CTL_ADD, to_poller[0], &event) == 0 && epoll_wait(poller, &event, 1, -1) == 1);
    return NULL;
}

static void *write_once(void *unused) {
    writer_id = gettid();
    CHECK(write(from_writer[1], written, sizeof written) == sizeof written);
    return NULL;
}

// These threads wait already when the handler is installed, so no tracer has seen their calls begin.
static void ignored_signals_wake_no_older_thread(void) {
    pthread_t poller, writer;
    CHECK(pipe(to_poller) == 0 && pipe(from_writer) == 0);
    CHECK(pthread_create(&poller, NULL, poll_once, NULL) == 0 && pthread_create(&writer, NULL, write_once, NULL) == 0);
    while (!poller_id || !writer_id) usleep(1000);
    wait_until_asleep(poller_id);
    wait_until_asleep(writer_id);
    handle(SIGALRM, 0);
    CHECK(pthread_kill(poller, SIGWINCH) == 0 && pthread_kill(writer, SIGWINCH) == 0);
    wait_until_asleep(poller_id);
    wait_until_asleep(writer_id);
    CHECK(write(to_poller[1], "", 1) == 1);
    char piece[4096];
    for (ssize_t total = 0, length; total < sizeof written; total += length) {
        CHECK((length = read(from_writer[0], piece, sizeof piece)) > 0);
    }
    CHECK(pthread_join(poller, NULL) == 0 && pthread_join(writer, NULL) == 0);
}

static void ignored_signals_end_no_timed_wait(void) {
    handle(SIGALRM, 0);
    pid_t child = fork();
    if (child == 0) {
        struct epoll_event event;
        struct timespec began, ended, time = {0, 50000000};
        sigset_t none;
        sigemptyset(&none);
        clock_gettime(CLOCK_MONOTONIC, &began);
        CHECK(epoll_wait(epoll_create1(0), &event, 1, 50) == 0 && epoll_pwait(epoll_create1(0), &event, 1, 50, &none) == 0);
        CHECK(sigtimedwait(&none, NULL, &time) == -1 && errno == EAGAIN);
        clock_gettime(CLOCK_MONOTONIC, &ended);
        CHECK((ended.tv_sec - began.tv_sec) * 1000 + (ended.tv_nsec - began.tv_nsec) / 1000000 >= 149);
        exit(0);
    }
    int status;
    while (waitpid(child, &status, WNOHANG) == 0) {
        kill(child, SIGWINCH);
        usleep(3000);
    }
    CHECK(status == 0);
}

static void job_control(void) {
    handle(SIGALRM, 0);
    pid_t child = fork();
    if (child == 0) {
        raise(SIGSTOP);
        execl("/bin/sh", "sh", "-c", "grep -q 'TracerPid:.0' /proc/$$/status && kill -KILL $$", NULL);
    }
    CHECK(WIFSTOPPED(status_of(child, WUNTRACED)));
    usleep(20 * period_microseconds);
    CHECK(waitpid(child, NULL, WNOHANG) == 0 && kill(child, SIGCONT) == 0);
    CHECK(WTERMSIG(status_of(child, 0)) == SIGKILL);
}

static void debug(void) {
    handle(SIGALRM, 0);
    pid_t child = vfork();
    if (child == 0) {
        if (ptrace(PTRACE_TRACEME, 0, 0, 0) == 0) execl("/bin/true", "true", NULL);
        _exit(1);
    }
    CHECK(WIFSTOPPED(status_of(child, 0)) && ptrace(PTRACE_CONT, child, 0, 0) == 0 && status_of(child, 0) == 0);
    child = fork();
    while (child == 0) pause();
    CHECK(ptrace(PTRACE_ATTACH, child, 0, 0) == 0 && WIFSTOPPED(status_of(child, 0)) && kill(child, SIGKILL) == 0);
}

int main(int count, char **arguments) {
    setbuf(stdout, NULL);
    if (strcmp(arguments[1], "debug") == 0) {
        debug();
    } else if (strcmp(arguments[1], "await") == 0) {
        handle(SIGUSR1, 0);
        puts("ready");
        for (rounds = 1; handled < 300;) work("file");
        signal(SIGUSR1, SIG_IGN);
    } else {
        period_microseconds = atoi(arguments[2]);
        rounds = atoi(arguments[3]);
        void (*checks[])(void) = {
            with_timer, with_restarting_timer, in_threads, in_a_child_that_is_killed, waits_are_interrupted,
            one_signal_ends_a_wait, a_restarted_wait_goes_on, ignored_signals_wake_nothing,
            ignored_signals_wake_no_older_thread, ignored_signals_end_no_timed_wait, job_control,
        };
        for (size_t index = 0; index < sizeof checks / sizeof *checks; index++) {
            pid_t child = fork();
            if (child == 0) {
                checks[index]();
                exit(0);
            }
            CHECK(status_of(child, 0) == 0);
        }
    }
    puts("done");
}
