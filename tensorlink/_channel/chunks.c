/* Lends ZeroMQ the caller's memory, for as long as the network keeps up.
 *
 * A loan cannot be recalled, and a send must not wait for a slow or frozen peer. So a chunk is lent only if the
 * system's buffer has room for it, and for all that may be queued before it. ZeroMQ's thread then writes it whatever
 * the network does. That thread says when it is done with a chunk, lent or copied, which shows how far its queue is.
 */

#include "native.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <time.h>

#define LEAST_RATE 350e6 /* in bytes a second; a slower network is not waited for */
#define PAUSE 100e-6

/* It outlives the connection if ZeroMQ still has chunks. */
struct Returns {
    atomic_ullong users;
    atomic_ullong position; /* the end of the last chunk that has come back */
    pthread_mutex_t lock;
    pthread_cond_t changed;
};

typedef struct {
    Returns *returns;
    uint64_t end;
    char copy[];
} Chunk;

static void release(Returns *returns) {
    if (returns && atomic_fetch_sub(&returns->users, 1) == 1) {
        free(returns);
    }
}

bool chunks_open(Chunks *chunks, int fd, uint64_t unsent_limit) {
    *chunks = (Chunks){.fd = fd, .unsent_limit = unsent_limit, .returns = malloc(sizeof(Returns))};
    if (chunks->returns) {
        *chunks->returns = (Returns){1, 0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
    }
    return chunks->returns;
}

void chunks_close(Chunks *chunks) {
    release(chunks->returns);
}

/* On any thread, and without the GIL. */
static void on_return(void *Py_UNUSED(data), void *hint) {
    Chunk *chunk = hint;
    Returns *returns = chunk->returns;
    pthread_mutex_lock(&returns->lock);
    returns->position = Py_MAX(returns->position, chunk->end);
    pthread_mutex_unlock(&returns->lock);
    pthread_cond_broadcast(&returns->changed);
    free(chunk);
    release(returns);
}

/* False if memory has run out. */
bool chunks_wrap(Chunks *chunks, Part *part, Span data, bool lends) {
    size_t size = (size_t)data.size;
    Chunk *chunk = malloc(sizeof(Chunk) + (lends ? 0 : size));
    if (!chunk || zmq.msg_init_data(part, lends ? (void *)data.data : chunk->copy, size, on_return, chunk) < 0) {
        free(chunk);
        return false;
    }
    memcpy(chunk->copy, data.data, lends ? 0 : size);
    chunk->returns = chunks->returns;
    chunk->end = chunks->last_chunk_end = chunks->sent += size;
    chunks->last_loan_end = lends ? chunk->end : chunks->last_loan_end;
    atomic_fetch_add(&chunk->returns->users, 1);
    return true;
}

/* Other threads run meanwhile. */
static bool await_return(Returns *returns, uint64_t position, double seconds) {
    if (returns->position < position) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        long long nanoseconds = until.tv_nsec + (long long)(seconds * 1e9);
        until.tv_sec += (time_t)(nanoseconds / 1000000000);
        until.tv_nsec = (long)(nanoseconds % 1000000000);
        PyThreadState *thread = PyEval_SaveThread();
        pthread_mutex_lock(&returns->lock);
        while (returns->position < position && !pthread_cond_timedwait(&returns->changed, &returns->lock, &until)) {
        }
        pthread_mutex_unlock(&returns->lock);
        PyEval_RestoreThread(thread);
    }
    return returns->position >= position;
}

bool chunks_await_loans(Chunks *chunks, double seconds) {
    return await_return(chunks->returns, chunks->last_loan_end, seconds);
}

/* How much the socket can hold and stay writable, and how much it holds. Zeros where the system does not say. */
static uint64_t send_buffer(const Chunks *chunks, uint64_t *used) {
    enum { SNDBUF = 3, WMEM_QUEUED = 5, FIELDS };
    uint32_t info[FIELDS] = {0};
#ifdef SO_MEMINFO
    getsockopt(chunks->fd, SOL_SOCKET, SO_MEMINFO, info, &(socklen_t){sizeof info});
#endif
    *used = info[WMEM_QUEUED];
    /* Linux's own limit is two thirds of the buffer, and it counts its overhead against that. */
    return Py_MIN((uint64_t)info[SNDBUF] * 3 / 5, chunks->unsent_limit / 2);
}

bool chunks_find_room(Chunks *chunks, size_t size, bool may_wait) {
    double deadline = now() + (double)size / LEAST_RATE;
    for (;;) {
        /* In this order, so that bytes which leave ZeroMQ's queue meanwhile count twice, and not never. */
        uint64_t returned = chunks->returns->position, queued = chunks->sent - returned;
        uint64_t used, limit = send_buffer(chunks, &used);
        if (queued + used + size <= limit) {
            return true;
        }
        /* Only a chunk's return shows that the queue has moved. */
        uint64_t after_the_chunks = chunks->sent - chunks->last_chunk_end;
        bool is_behind = chunks->last_chunk_end > chunks->last_loan_end && queued > 2 * CHUNK_BYTES;
        if (!may_wait || is_behind || after_the_chunks + size > limit || now() > deadline) {
            return false;
        }
        await_return(chunks->returns, returned + 1, queued > after_the_chunks ? Py_MAX(deadline - now(), 0) : PAUSE);
    }
}
