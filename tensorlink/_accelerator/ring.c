/* One writer and one reader for each direction, with a pipe as the bell for whoever sleeps.
 *
 * A position counts all bytes so far. Its owner stores it with release, after touching the bytes before it, and the
 * other end loads it with acquire. A sleeper sets its flag and then looks at the position, while the other end stores
 * the position and then looks at the flag. With a full fence between each pair, at least one sees the other.
 */

#include "native.h"

#include <errno.h>
#include <time.h>
#include <unistd.h>

static int64_t checked(uint64_t used) {
    return used <= RING_BYTES ? (int64_t)used : -1;
}

int64_t ring_unread(const Ring *ring) {
    return checked(atomic_load_explicit(&ring->in->written, memory_order_acquire) - ring->read);
}

int64_t ring_room(Ring *ring, uint64_t wanted) {
    if (RING_BYTES - (ring->written - ring->peer_read) < wanted) {
        uint64_t read = atomic_load_explicit(&ring->out->read, memory_order_acquire);
        if (checked(ring->written - read) < 0) {
            return -1;
        }
        ring->peer_read = read;
    }
    return (int64_t)(RING_BYTES - (ring->written - ring->peer_read));
}

static size_t before_the_wrap(uint64_t position, size_t size) {
    size_t left = RING_BYTES - position % RING_BYTES;
    return size < left ? size : left;
}

void ring_get(const Ring *ring, uint64_t position, void *to, size_t size) {
    size_t first = before_the_wrap(position, size);
    memcpy(to, ring->in->bytes + position % RING_BYTES, first);
    memcpy((char *)to + first, ring->in->bytes, size - first);
}

void ring_put(Ring *ring, uint64_t position, const void *from, size_t size) {
    size_t first = before_the_wrap(position, size);
    memcpy(ring->out->bytes + position % RING_BYTES, from, first);
    memcpy(ring->out->bytes, (const char *)from + first, size - first);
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
    atomic_store_explicit(&ring->in->read, end, memory_order_release);
    ring_if_asked(ring, &ring->in->wants_room);
}

void ring_publish(Ring *ring, uint64_t end) {
    ring->written = end;
    atomic_store_explicit(&ring->out->written, end, memory_order_release);
    ring_if_asked(ring, &ring->out->wants_data);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* Other threads run meanwhile, and may even close the ring. */
void ring_spin(Ring *ring, double seconds) {
    PyObject *memory = Py_NewRef(ring->memory);
    atomic_ullong *written = &ring->in->written;
    uint64_t read = ring->read;
    PyThreadState *thread = PyEval_SaveThread();
    double deadline = now() + seconds;
    while (atomic_load_explicit(written, memory_order_relaxed) == read && now() < deadline) {
    }
    PyEval_RestoreThread(thread);
    Py_DECREF(memory);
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
        size = size > RING_BYTES / 2 ? (uint64_t)room : 0; /* a permit can only read from the start of a packet */
    }
    if (size) {
        ring_put(ring, ring->written, data, size);
        ring_publish(ring, ring->written + size);
    }
    return PyLong_FromUnsignedLongLong(size);
}

static PyObject *read_some(Ring *ring, char *to, uint64_t size) {
    int64_t unread = ring->memory ? ring_unread(ring) : 0;
    if (unread < 0) {
        return fail(EPROTO);
    }
    size = (uint64_t)unread < size ? (uint64_t)unread : size;
    if (!size) {
        Py_RETURN_NONE;
    }
    PyObject *result = PyLong_FromUnsignedLongLong(size);
    if (result) {
        ring_get(ring, ring->read, to, size);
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

static int Ring_clear(Ring *ring) {
    Py_CLEAR(ring->memory);
    return 0;
}

static PyObject *Ring_close(Ring *ring, PyObject *Py_UNUSED(nothing)) {
    Ring_clear(ring);
    Py_RETURN_NONE;
}

static int Ring_traverse(Ring *ring, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)ring));
    Py_VISIT(ring->memory);
    return 0;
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

static PyMemberDef members[] = {{"taken", T_ULONGLONG, offsetof(Ring, taken), 0, NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_new, Ring_new},     {Py_tp_dealloc, dealloc_cleared}, {Py_tp_traverse, Ring_traverse},
    {Py_tp_clear, Ring_clear}, {Py_tp_methods, methods},         {Py_tp_members, members},
    {0},
};

PyType_Spec ring_spec = {"tensorlink._accelerator.native.Ring", sizeof(Ring), 0, Py_TPFLAGS_HAVE_GC, slots};
