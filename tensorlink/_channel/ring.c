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
#define MAX_PAYLOAD_BYTES (128 << 10)    /* up to here, two copies cost less than lending a block */
#define CACHE_LINE 128

_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "an atomic that takes a lock does not work between processes");

/* The peer can write anything here at any time, so a value is checked after it has been read. */
typedef struct {
    alignas(CACHE_LINE) atomic_ullong written;
    alignas(CACHE_LINE) atomic_ullong read;
    alignas(CACHE_LINE) atomic_ullong wants_data; /* the reader may be asleep */
    alignas(CACHE_LINE) atomic_ullong wants_room; /* the writer may be */
    alignas(CACHE_LINE) unsigned char bytes[RING_BYTES];
} Direction;

struct Ring {
    Wire wire; /* its owner keeps both directions mapped */
    Direction *in, *out;
    uint64_t read, written; /* our own positions, of which the shared ones are only copies */
    uint64_t peer_read;     /* as last seen, which spares a cache miss while there is room */
    Message *resident;      /* the last that was read, while its payload still lies here; no reference */
    int bell;
    unsigned forks; /* how many lay behind the process that made it */
};

const long ring_mapping_bytes = 2 * sizeof(Direction);

static unsigned forks;

/* In the child, before Python's own hooks, which may free a resident. */
void on_fork(void) {
    forks++;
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

static Cursor cursor_on(Direction *direction, uint64_t at) {
    return (Cursor){direction->bytes, RING_BYTES - 1, at};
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

/* Give the bytes up to `end` back to the writer. A resident has left by then. */
void ring_release(Ring *ring, uint64_t end) {
    ring->resident = NULL;
    ring->read = end;
    if (ring->bell >= 0 && ring->forks == forks) { /* a forked child must leave its parent's ring alone */
        atomic_store_explicit(&ring->in->read, end, memory_order_release);
        ring_if_asked(ring, &ring->in->wants_room);
    }
}

static void ring_publish(Ring *ring, uint64_t end) {
    ring->written = end;
    atomic_store_explicit(&ring->out->written, end, memory_order_release);
    ring_if_asked(ring, &ring->out->wants_data);
}

static bool reserve(Wire *wire, Draft *draft) {
    Ring *ring = (Ring *)wire;
    uint64_t size = sizeof(Packet) + draft->frame_size + draft->payload_size;
    if (ring_room(ring, size) < (int64_t)size) {
        return false;
    }
    draft->cursor = cursor_on(ring->out, ring->written + sizeof(Packet));
    return true;
}

static bool publish(Wire *wire, Draft *draft) {
    Ring *ring = (Ring *)wire;
    Cursor start = cursor_on(ring->out, ring->written);
    put(&start, &(Packet){(uint32_t)draft->frame_size, (uint32_t)draft->payload_size, 0}, sizeof(Packet));
    ring_publish(ring, draft->cursor.at);
    return true;
}

static Sighting peek(Wire *wire, Packet *packet, Cursor *cursor) {
    Ring *ring = (Ring *)wire;
    if (ring->resident && !move_out(ring->resident)) {
        return FOR_THE_LINK;
    }
    int64_t unread = ring_unread(ring);
    if (unread < (int64_t)sizeof(Packet)) {
        return unread ? FOR_THE_LINK : NOTHING;
    }
    *cursor = cursor_on(ring->in, ring->read);
    get(cursor, packet, sizeof(Packet));
    bool is_whole = sizeof(Packet) + (uint64_t)packet->frame_size + packet->payload_size <= (uint64_t)unread;
    return is_whole && !packet->note_size ? WHOLE : FOR_THE_LINK;
}

static bool hand_over(Wire *wire, Message *message) {
    message->ring = (Ring *)Py_NewRef((PyObject *)wire);
    message->ring->resident = message;
    return true;
}

/* True if something has come by then. Other threads run meanwhile, and may even close the ring. */
static bool spin(Wire *wire, double until, bool Py_UNUSED(sleeps), const Ledger *Py_UNUSED(ledger)) {
    Ring *ring = (Ring *)wire;
    PyObject *memory = Py_NewRef(ring->wire.owner);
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

static const Wiring wiring = {MAX_PAYLOAD_BYTES, reserve, publish, peek, hand_over, spin, NULL};

static PyObject *fail(int error) {
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *write_some(Ring *ring, const char *data, uint64_t size) {
    if (!ring->wire.owner) {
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
    int64_t unread = ring->wire.owner ? ring_unread(ring) : 0;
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
        ring_release(ring, ring->read + size);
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
    return PyBool_FromLong(ring->wire.owner && ring_unread(ring));
}

static PyObject *Ring_arm(Ring *ring, PyObject *nothing) {
    if (ring->wire.owner) {
        ask_for_bell(&ring->in->wants_data);
    }
    return Ring_has_data(ring, nothing);
}

static PyObject *Ring_close(Ring *ring, PyObject *Py_UNUSED(nothing)) {
    ring->bell = -1;
    if (ring->resident && !move_out(ring->resident)) {
        return NULL;
    }
    Py_CLEAR(ring->wire.owner);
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
    Ring *ring = (Ring *)new_wire(type, &wiring, memory);
    if (ring) {
        Direction *directions = (Direction *)(uintptr_t)address;
        ring->in = &directions[is_first];
        ring->out = &directions[!is_first];
        ring->bell = bell;
        ring->forks = forks;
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

static PyMemberDef members[] = {WIRE_MEMBERS, {0}};

static PyType_Slot slots[] = {
    {Py_tp_new, Ring_new},     {Py_tp_dealloc, wire_dealloc}, {Py_tp_traverse, wire_traverse},
    {Py_tp_clear, wire_clear}, {Py_tp_methods, methods},      {Py_tp_members, members},
    {0},
};

PyType_Spec ring_spec = {"tensorlink._channel.native.Ring", sizeof(Ring), 0, Py_TPFLAGS_HAVE_GC, slots};
