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
#define YIELD_AFTER 40e-6                /* a peer that is slower may be waiting for this core */
#define CACHE_LINE 128

_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "an atomic that takes a lock does not work between processes");

/* One direction. The peer can write anything here at any time, so a value is checked after it has been read. */
struct Stream {
    alignas(CACHE_LINE) atomic_ullong written;
    alignas(CACHE_LINE) atomic_ullong read;
    alignas(CACHE_LINE) atomic_ullong wants_data; /* the reader may be asleep */
    alignas(CACHE_LINE) atomic_ullong wants_room; /* the writer may be */
    alignas(CACHE_LINE) unsigned char bytes[RING_BYTES];
};

const long ring_mapping_bytes = 2 * sizeof(Stream);

static unsigned forks;

/* In the child, before Python's own hooks, which may free a resident. */
void on_fork(void) {
    forks++;
}

static size_t before_the_wrap(const Cursor *cursor, size_t size) {
    uint64_t after_the_first = cursor->mask - (cursor->at & cursor->mask);
    return size <= after_the_first ? size : after_the_first + 1;
}

void get(Cursor *cursor, void *to, size_t size) {
    size_t first = before_the_wrap(cursor, size);
    memcpy(to, cursor->bytes + (cursor->at & cursor->mask), first);
    if (first < size) {
        memcpy((char *)to + first, cursor->bytes, size - first);
    }
    cursor->at += size;
}

void put(Cursor *cursor, const void *from, size_t size) {
    size_t first = before_the_wrap(cursor, size);
    memcpy(cursor->bytes + (cursor->at & cursor->mask), from, first);
    if (first < size) {
        memcpy(cursor->bytes, (const char *)from + first, size - first);
    }
    cursor->at += size;
}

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

static Cursor cursor_on(Stream *stream, uint64_t at) {
    return (Cursor){stream->bytes, RING_BYTES - 1, at};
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

void ring_consume(Ring *ring, uint64_t end) {
    ring->read = end;
    if (ring->bell >= 0 && ring->forks == forks) { /* a forked child must leave its parent's stream alone */
        atomic_store_explicit(&ring->in->read, end, memory_order_release);
        ring_if_asked(ring, &ring->in->wants_room);
    }
}

void ring_publish(Ring *ring, uint64_t end) {
    ring->written = end;
    atomic_store_explicit(&ring->out->written, end, memory_order_release);
    ring_if_asked(ring, &ring->out->wants_data);
}

static bool are_empty(PyObject *queues) {
    for (Py_ssize_t i = 0; i < PyList_Size(queues); i++) {
        if (PyObject_Size(PyList_GetItem(queues, i))) {
            return false;
        }
    }
    return true;
}

/* Whether a channel may write that much now, and where. */
bool ring_reserve(Ring *ring, uint64_t size, Cursor *cursor) {
    *cursor = cursor_on(ring->out, ring->written);
    return ring->memory && are_empty(ring->before_writing) && ring_room(ring, size) >= (int64_t)size;
}

/* Whether a channel may read the next packet, once that has come. */
bool ring_is_readable(Ring *ring) {
    return ring->memory && are_empty(ring->before_reading) && (!ring->resident || move_out(ring->resident));
}

/* False unless the next packet is whole. The cursor is then at its frame. */
bool ring_peek(Ring *ring, Packet *packet, Cursor *cursor) {
    int64_t unread = ring_unread(ring);
    if (unread < (int64_t)sizeof(Packet)) {
        return false;
    }
    *cursor = cursor_on(ring->in, ring->read);
    get(cursor, packet, sizeof(Packet));
    return sizeof(Packet) + (uint64_t)packet->frame_size + packet->payload_size + packet->note_size <= (uint64_t)unread;
}

bool ring_is_empty(const Ring *ring) {
    return !ring_unread(ring);
}

/* True if something has come by then. Other threads run meanwhile, and may even close the ring. */
bool ring_spin(Ring *ring, double until) {
    PyObject *memory = Py_NewRef(ring->memory);
    atomic_ullong *written = &ring->in->written;
    uint64_t read = ring->read;
    bool has_come;
    PyThreadState *thread = PyEval_SaveThread();
    double began = now(), time;
    while (!(has_come = atomic_load_explicit(written, memory_order_relaxed) != read) && (time = now()) < until) {
        if (time > began + YIELD_AFTER) {
            sched_yield();
        }
    }
    PyEval_RestoreThread(thread);
    Py_DECREF(memory);
    return has_come;
}

static PyObject *fail(int error) {
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *write_some(Ring *ring, const char *data, uint64_t size) {
    if (!ring->memory) {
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
        size = size > RING_BYTES / 2 ? (uint64_t)room : 0; /* a channel can only read from the start of a packet */
    }
    if (size) {
        Cursor cursor = cursor_on(ring->out, ring->written);
        put(&cursor, data, size);
        ring_publish(ring, ring->written + size);
    }
    return PyLong_FromUnsignedLongLong(size);
}

static PyObject *read_some(Ring *ring, char *to, uint64_t size) {
    if (ring->resident && !move_out(ring->resident)) {
        return NULL;
    }
    int64_t unread = ring->memory ? ring_unread(ring) : 0;
    if (unread < 0) {
        return fail(EPROTO);
    }
    size = (uint64_t)unread < size ? (uint64_t)unread : size;
    if (!size) {
        return Py_NewRef(Py_None);
    }
    PyObject *result = PyLong_FromUnsignedLongLong(size);
    if (result) {
        Cursor cursor = cursor_on(ring->in, ring->read);
        get(&cursor, to, size);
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
    return PyBool_FromLong(ring->memory && ring_unread(ring));
}

static PyObject *Ring_arm(Ring *ring, PyObject *nothing) {
    if (ring->memory) {
        ask_for_bell(&ring->in->wants_data);
    }
    return Ring_has_data(ring, nothing);
}

static PyObject *Ring_close(Ring *ring, PyObject *Py_UNUSED(nothing)) {
    ring->bell = -1;
    if (ring->resident && !move_out(ring->resident)) {
        return NULL;
    }
    Py_CLEAR(ring->memory);
    return Py_NewRef(Py_None);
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
        ring->memory = Py_NewRef(memory);
        ring->in = &streams[is_first];
        ring->out = &streams[!is_first];
        ring->bell = bell;
        ring->forks = forks;
        if (!(ring->before_writing = PyList_New(0)) || !(ring->before_reading = PyList_New(0))) {
            Py_CLEAR(ring);
        }
    }
    return (PyObject *)ring;
}

static PyMethodDef methods[] = {
    {"write", METHOD(Ring_write), METH_O, NULL},
    {"readinto", METHOD(Ring_readinto), METH_O, NULL},
    {"has_data", METHOD(Ring_has_data), METH_NOARGS, NULL},
    {"arm", METHOD(Ring_arm), METH_NOARGS, NULL},
    {"close", METHOD(Ring_close), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"_memory", T_OBJECT, offsetof(Ring, memory), READONLY, NULL},
    MEMBER(Ring, before_writing, T_OBJECT, READONLY),
    MEMBER(Ring, before_reading, T_OBJECT, READONLY),
    MEMBER(Ring, taken, T_LONGLONG, 0),
    {0},
};

static int Ring_traverse(PyObject *self, visitproc visit, void *arg) {
    return visit_members(self, members, visit, arg);
}

static int Ring_clear(PyObject *self) {
    return clear_members(self, members);
}

static void Ring_dealloc(PyObject *self) {
    dealloc_cleared(self, Ring_clear);
}

static PyType_Slot slots[] = {
    {Py_tp_new, Ring_new},     {Py_tp_dealloc, Ring_dealloc}, {Py_tp_traverse, Ring_traverse},
    {Py_tp_clear, Ring_clear}, {Py_tp_methods, methods},      {Py_tp_members, members},
    {0},
};

PyType_Spec ring_spec = {"tensorlink._channel.native.Ring", sizeof(Ring), 0, Py_TPFLAGS_HAVE_GC, slots};
