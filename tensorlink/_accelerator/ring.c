/* One writer and one reader for each direction, with a pipe as the bell for whoever sleeps.
 *
 * A position counts all bytes so far. Its owner stores it with release, after touching the bytes before it, and the
 * other end loads it with acquire. A sleeper sets its flag and then looks at the position, while the other end stores
 * the position and then looks at the flag. With a full fence between each pair, at least one sees the other.
 */

#include "native.h"

#include <errno.h>
#include <sched.h>
#include <unistd.h>

#define RING_BYTES ((uint64_t)256 << 10) /* a power of two */
#define MAX_PAYLOAD_BYTES (128 << 10)    /* up to here, two copies cost less than lending a block */
#define YIELD_AFTER 40e-6                /* a peer that is slower may be waiting for this core */
#define CACHE_LINE 128
#define LENGTH_BYTES 4 /* before each packet, little-endian */

_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "an atomic that takes a lock does not work between processes");

/* One direction. The peer can write anything here at any time, so a value is checked after it has been read. */
typedef struct {
    alignas(CACHE_LINE) atomic_ullong written;
    alignas(CACHE_LINE) atomic_ullong read;
    alignas(CACHE_LINE) atomic_ullong wants_data; /* the reader may be asleep */
    alignas(CACHE_LINE) atomic_ullong wants_room; /* the writer may be */
    alignas(CACHE_LINE) unsigned char bytes[RING_BYTES];
} Stream;

typedef struct {
    Channel channel; /* its owner keeps both streams mapped */
    Stream *in, *out;
    uint64_t read, written; /* our own positions, of which the shared ones are only copies */
    uint64_t peer_read;     /* as last seen, which spares a cache miss while there is room */
    int bell;
} Ring;

const long ring_mapping_bytes = 2 * sizeof(Stream);

/* -1 if the peer's position is impossible. */
static int64_t checked(uint64_t used) {
    return used <= RING_BYTES ? (int64_t)used : -1;
}

static int64_t ring_unread(const Ring *ring) {
    return checked(atomic_load_explicit(&ring->in->written, memory_order_acquire) - ring->read);
}

static int64_t ring_room(Ring *ring, uint64_t wanted) {
    if (RING_BYTES - (ring->written - ring->peer_read) < wanted) {
        uint64_t read = atomic_load_explicit(&ring->out->read, memory_order_acquire);
        if (checked(ring->written - read) < 0) {
            return -1;
        }
        ring->peer_read = read;
    }
    return (int64_t)(RING_BYTES - (ring->written - ring->peer_read));
}

static Window window_on(Stream *stream, uint64_t at, uint64_t size) {
    return (Window){stream->bytes, RING_BYTES - 1, at, at + size};
}

static void ask_for_bell(atomic_ullong *flag) {
    atomic_store_explicit(flag, 1, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}

static void ring_if_asked(const Ring *ring, atomic_ullong *flag) {
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(flag, memory_order_relaxed) && atomic_exchange(flag, 0)) {
        ssize_t sent = write(ring->bell, "", 1);
        (void)sent; /* it can only be full, and then it is ringing already */
    }
}

static void ring_consume(Ring *ring, uint64_t end) {
    ring->read = end;
    atomic_store_explicit(&ring->in->read, end, memory_order_release);
    ring_if_asked(ring, &ring->in->wants_room);
}

static void ring_publish(Ring *ring, uint64_t end) {
    ring->written = end;
    atomic_store_explicit(&ring->out->written, end, memory_order_release);
    ring_if_asked(ring, &ring->out->wants_data);
}

static bool send_packet(Channel *channel, Outgoing *message) {
    Ring *ring = (Ring *)channel;
    uint64_t size = packet_size(message), total = LENGTH_BYTES + size;
    if (message->payload.size > MAX_PAYLOAD_BYTES || ring_room(ring, total) < (int64_t)total) {
        return false;
    }
    unsigned char length[LENGTH_BYTES];
    for (int i = 0; i < LENGTH_BYTES; i++) {
        length[i] = (unsigned char)(size >> 8 * i);
    }
    window_put(window_on(ring->out, ring->written, LENGTH_BYTES), length);
    packet_write(window_on(ring->out, ring->written + LENGTH_BYTES, size), message);
    ring_publish(ring, ring->written + total);
    return true;
}

static bool peek(Channel *channel, Window *packet) {
    Ring *ring = (Ring *)channel;
    int64_t unread = ring_unread(ring);
    if (unread < LENGTH_BYTES) {
        return false;
    }
    const volatile unsigned char *bytes = ring->in->bytes;
    uint64_t size = 0;
    for (unsigned i = 0; i < LENGTH_BYTES; i++) {
        size |= (uint64_t)bytes[(ring->read + i) % RING_BYTES] << 8 * i;
    }
    *packet = window_on(ring->in, ring->read + LENGTH_BYTES, size);
    return LENGTH_BYTES + size <= (uint64_t)unread;
}

static bool take(Channel *channel, const Incoming *message, void *to) {
    Ring *ring = (Ring *)channel;
    if (message->payload.at == message->payload.end || message->payload.end <= ring->read) {
        return false;
    }
    window_get(message->payload, to);
    ring_consume(ring, message->payload.end);
    return true;
}

/* Other threads run meanwhile, and may even close the ring. */
static void spin(Channel *channel, double seconds) {
    Ring *ring = (Ring *)channel;
    if (ring_unread(ring)) {
        return;
    }
    PyObject *memory = Py_NewRef(channel->owner);
    atomic_ullong *written = &ring->in->written;
    uint64_t read = ring->read;
    PyThreadState *thread = PyEval_SaveThread();
    double began = now(), waited;
    while (atomic_load_explicit(written, memory_order_relaxed) == read && (waited = now() - began) < seconds) {
        if (waited > YIELD_AFTER) {
            sched_yield();
        }
    }
    PyEval_RestoreThread(thread);
    Py_DECREF(memory);
}

static bool finish(Channel *Py_UNUSED(channel)) {
    return true;
}

static const Operations operations = {send_packet, peek, take, spin, finish};

static PyObject *fail(int error) {
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *write_some(Ring *ring, const char *data, uint64_t size) {
    if (!ring->channel.owner) {
        return fail(EBADF);
    }
    int64_t room = ring_room(ring, size);
    if (room >= 0 && (uint64_t)room < size) {
        ask_for_bell(&ring->out->wants_room);
        room = ring_room(ring, size);
    }
    if (room < 0) {
        return fail(EPROTO);
    }
    if ((uint64_t)room < size) {
        size = size > RING_BYTES / 2 ? (uint64_t)room : 0; /* a permit can only read from the start of a packet */
    }
    if (size) {
        window_put(window_on(ring->out, ring->written, size), data);
        ring_publish(ring, ring->written + size);
    }
    return PyLong_FromUnsignedLongLong(size);
}

static PyObject *read_some(Ring *ring, char *to, uint64_t size) {
    int64_t unread = ring->channel.owner ? ring_unread(ring) : 0;
    if (unread < 0) {
        return fail(EPROTO);
    }
    size = (uint64_t)unread < size ? (uint64_t)unread : size;
    if (!size) {
        Py_RETURN_NONE;
    }
    PyObject *result = PyLong_FromUnsignedLongLong(size);
    if (result) {
        window_get(window_on(ring->in, ring->read, size), to);
        ring_consume(ring, ring->read + size);
    }
    return result;
}

static PyObject *Ring_write(Ring *ring, PyObject *data) {
    Py_buffer view;
    if (PyObject_GetBuffer(data, &view, PyBUF_SIMPLE) < 0) {
        return NULL;
    }
    PyObject *result = write_some(ring, view.buf, (uint64_t)view.len);
    PyBuffer_Release(&view);
    return result;
}

static PyObject *Ring_readinto(Ring *ring, PyObject *buffer) {
    Py_buffer view;
    if (PyObject_GetBuffer(buffer, &view, PyBUF_WRITABLE) < 0) {
        return NULL;
    }
    PyObject *result = read_some(ring, view.buf, (uint64_t)view.len);
    PyBuffer_Release(&view);
    return result;
}

static PyObject *Ring_has_data(Ring *ring, PyObject *Py_UNUSED(nothing)) {
    return PyBool_FromLong(ring->channel.owner && ring_unread(ring));
}

static PyObject *Ring_arm(Ring *ring, PyObject *nothing) {
    if (ring->channel.owner) {
        ask_for_bell(&ring->in->wants_data);
    }
    return Ring_has_data(ring, nothing);
}

static PyObject *Ring_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *memory;
    unsigned long long address;
    int is_first, bell;
    if (!PyArg_ParseTuple(arguments, "OKpi", &memory, &address, &is_first, &bell)) {
        return NULL;
    }
    if (!address || address % CACHE_LINE) {
        return fail(EINVAL);
    }
    Ring *ring = (Ring *)PyType_GenericAlloc(type, 0);
    if (ring) {
        Stream *streams = (Stream *)(uintptr_t)address;
        ring->channel.does = &operations;
        ring->channel.owner = Py_NewRef(memory);
        ring->in = &streams[is_first];
        ring->out = &streams[!is_first];
        ring->bell = bell;
    }
    return (PyObject *)ring;
}

static PyMethodDef methods[] = {
    {"write", METHOD(Ring_write), METH_O, NULL},
    {"readinto", METHOD(Ring_readinto), METH_O, NULL},
    {"has_data", METHOD(Ring_has_data), METH_NOARGS, NULL},
    {"arm", METHOD(Ring_arm), METH_NOARGS, NULL},
    {"close", METHOD(channel_close), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {{"taken", T_ULONGLONG, offsetof(Channel, taken), 0, NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_new, Ring_new},        {Py_tp_dealloc, dealloc_cleared}, {Py_tp_traverse, channel_traverse},
    {Py_tp_clear, channel_clear}, {Py_tp_methods, methods},         {Py_tp_members, members},
    {0},
};

PyType_Spec ring_spec = {"tensorlink._accelerator.native.Ring", sizeof(Ring), 0, Py_TPFLAGS_HAVE_GC, slots};
