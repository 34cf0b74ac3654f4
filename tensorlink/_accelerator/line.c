/* One connection of a tapped socket. It carries a permit's packets, and lends ZeroMQ the chunks of large payloads.
 *
 * ZeroMQ's thread says when it has finished with a chunk, and needs no GIL for that. Chunks leave in order, so that
 * also tells how much can still be in ZeroMQ's queue.
 */

#include "native.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#define MAX_IDENTITY_BYTES 255

/* It outlives its line if ZeroMQ still has chunks. */
typedef struct {
    atomic_ullong users;
    atomic_ullong finished; /* the position of the end of the last chunk that ZeroMQ is done with */
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Progress;

typedef struct {
    Progress *progress;
    uint64_t end;
    char copy[];
} Chunk;

typedef struct {
    Channel channel; /* its owner is the tap */
    Progress *progress;
    unsigned long long sent;
    uint64_t last_chunk_end;
    Span identity;
    char identity_bytes[MAX_IDENTITY_BYTES];
} Line;

static Tap *tap_of(Channel *channel) {
    return (Tap *)channel->owner;
}

static bool send_packet(Channel *channel, const Outgoing *message) {
    Line *line = (Line *)channel;
    uint64_t size = packet_size(message);
    Part body;
    if (zmq.msg_init_size(&body, size) < 0) {
        return false;
    }
    packet_write((Window){zmq.msg_data(&body), UINT64_MAX, 0, size}, message);
    line->sent += size;
    return tap_send(tap_of(channel), line->identity, NULL, &body);
}

static bool peek(Channel *channel, Window *packet) {
    return tap_peek(tap_of(channel), ((Line *)channel)->identity, packet);
}

static void consume(Channel *channel, Window Py_UNUSED(packet)) {
    tap_consume(tap_of(channel));
}

static void spin(Channel *channel, double seconds) {
    tap_spin(tap_of(channel), seconds);
}

static bool report(Channel *channel) {
    PyObject *tap = Py_XNewRef(channel->owner);
    bool has_worked = !tap || tap_report((Tap *)tap);
    Py_XDECREF(tap);
    return has_worked;
}

static const Operations operations = {send_packet, peek, consume, spin, report};

static void release(Progress *progress) {
    if (progress && atomic_fetch_sub(&progress->users, 1) == 1) {
        free(progress);
    }
}

/* On any thread. */
static void on_chunk_done(void *Py_UNUSED(data), void *hint) {
    Chunk *chunk = hint;
    Progress *progress = chunk->progress;
    pthread_mutex_lock(&progress->lock);
    if (chunk->end > progress->finished) {
        progress->finished = chunk->end;
    }
    pthread_mutex_unlock(&progress->lock);
    pthread_cond_broadcast(&progress->changed);
    free(chunk);
    release(progress);
}

static bool send_chunk(Line *line, const Span *header, void *data, size_t size, bool lends) {
    Chunk *chunk = malloc(sizeof(Chunk) + (lends ? 0 : size));
    if (!chunk) {
        return false;
    }
    *chunk = (Chunk){line->progress, line->sent + size + (header ? (uint64_t)header->size : 0)};
    Part body;
    if (zmq.msg_init_data(&body, lends ? data : memcpy(chunk->copy, data, size), size, on_chunk_done, chunk) < 0) {
        free(chunk);
        return false;
    }
    atomic_fetch_add(&line->progress->users, 1);
    line->sent = line->last_chunk_end = chunk->end;
    tap_send(tap_of(&line->channel), line->identity, header, &body);
    return true;
}

/* send_chunk(header, chunk, lends) */
static PyObject *Line_send_chunk(Line *line, PyObject *arguments) {
    Span header;
    Py_buffer view;
    int lends;
    if (!PyArg_ParseTuple(arguments, "z#y*p", &header.data, &header.size, &view, &lends)) {
        return NULL;
    }
    bool has_worked =
        !line->channel.owner || send_chunk(line, header.data ? &header : NULL, view.buf, (size_t)view.len, lends);
    PyBuffer_Release(&view);
    return has_worked ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *Line_wait(Line *line, PyObject *limit) {
    double seconds = PyFloat_AsDouble(limit);
    if (PyErr_Occurred()) {
        return NULL;
    }
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    long long nanoseconds = until.tv_nsec + (long long)((seconds > 0 ? Py_MIN(seconds, 1) : 0) * 1e9);
    until.tv_sec += (time_t)(nanoseconds / 1000000000);
    until.tv_nsec = (long)(nanoseconds % 1000000000);
    Progress *progress = line->progress;
    uint64_t end = line->last_chunk_end;
    PyThreadState *thread = PyEval_SaveThread();
    pthread_mutex_lock(&progress->lock);
    while (progress->finished < end && !pthread_cond_timedwait(&progress->changed, &progress->lock, &until)) {
    }
    pthread_mutex_unlock(&progress->lock);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(progress->finished >= end);
}

static PyObject *Line_queued(Line *line, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLongLong(line->sent - line->progress->finished);
}

static void Line_dealloc(Line *line) {
    release(line->progress);
    dealloc_cleared((PyObject *)line);
}

static PyObject *Line_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *tap;
    Span identity;
    if (!PyArg_ParseTuple(arguments, "O!y#", TapType, &tap, &identity.data, &identity.size)) {
        return NULL;
    }
    if (identity.size > MAX_IDENTITY_BYTES) {
        PyErr_SetString(PyExc_ValueError, "not one of ZeroMQ's identities");
        return NULL;
    }
    Progress *progress = malloc(sizeof(Progress));
    if (!progress) {
        return PyErr_NoMemory();
    }
    *progress = (Progress){1, 0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
    Line *line = (Line *)PyType_GenericAlloc(type, 0);
    if (!line) {
        release(progress);
        return NULL;
    }
    line->channel.does = &operations;
    line->channel.owner = Py_NewRef(tap);
    line->progress = progress;
    line->identity = (Span){memcpy(line->identity_bytes, identity.data, (size_t)identity.size), identity.size};
    return (PyObject *)line;
}

static PyMethodDef methods[] = {
    {"send_chunk", METHOD(Line_send_chunk), METH_VARARGS, NULL},
    {"wait", METHOD(Line_wait), METH_O, NULL},
    {"close", METHOD(channel_close), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"taken", T_ULONGLONG, offsetof(Channel, taken), 0, NULL},
    {"sent", T_ULONGLONG, offsetof(Line, sent), 0, NULL},
    {0},
};

static PyGetSetDef properties[] = {{"queued", (getter)Line_queued, NULL, NULL, NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_new, Line_new},        {Py_tp_dealloc, Line_dealloc}, {Py_tp_traverse, channel_traverse},
    {Py_tp_clear, channel_clear}, {Py_tp_methods, methods},      {Py_tp_members, members},
    {Py_tp_getset, properties},   {0},
};

PyType_Spec line_spec = {"tensorlink._accelerator.native.Line", sizeof(Line), 0, Py_TPFLAGS_HAVE_GC, slots};
