/* What the accelerator's files share. It uses Python's stable ABI, and nothing of torch's. */

#ifndef TENSORLINK_NATIVE_H
#define TENSORLINK_NATIVE_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* ring.c: a stream of bytes in each direction, in memory that two processes share. */

#define RING_BYTES ((uint64_t)256 << 10) /* a power of two */
#define CACHE_LINE 128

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
    PyObject_HEAD
    PyObject *memory; /* keeps both streams mapped; NULL once the ring is closed */
    Stream *in, *out;
    uint64_t read, written; /* our own positions, of which the shared ones are only copies */
    uint64_t peer_read;     /* as last seen, which spares a cache miss while there is room */
    unsigned long long taken;
    int bell;
} Ring;

extern PyType_Spec ring_spec;

/* These two return -1 if the peer's position is impossible. */
int64_t ring_unread(const Ring *ring);
int64_t ring_room(Ring *ring, uint64_t wanted);

void ring_get(const Ring *ring, uint64_t position, void *to, size_t size);
void ring_put(Ring *ring, uint64_t position, const void *from, size_t size);
void ring_consume(Ring *ring, uint64_t end);
void ring_publish(Ring *ring, uint64_t end);
void ring_spin(Ring *ring, double seconds);

/* packets.c: the packet of a message that expects no gradient, and has its payload inside. */

#define MAX_RECEIPTS 256
#define MAX_LAYOUT_BYTES 1024

typedef struct {
    const char *data;
    Py_ssize_t size;
} Span;

typedef struct {
    uint64_t id;
    Py_ssize_t receipt_count;
    uint64_t receipts[MAX_RECEIPTS];
    Py_ssize_t layout_size;
    char layout[MAX_LAYOUT_BYTES];
    uint64_t payload_at, payload_size, end;
} Message;

uint64_t packet_size(Py_ssize_t receipt_count, Span key, Span layout, Span payload);
void packet_write(Ring *ring, const uint64_t *receipts, Py_ssize_t count, Span key, uint64_t id, Span layout,
                  Span payload);
bool packet_read(const Ring *ring, Span key, Message *message);

/* gate.c: the client's lock, which also tells a permit whether it still holds. */

typedef struct {
    PyObject_HEAD
    PyObject *acquire, *release; /* of the real lock */
    PyObject *urgent;            /* tasks that must come before any call */
    PyObject *journal;
    unsigned long long era; /* odd while the lock is held */
    unsigned long long takes;
    double spent; /* the credit that this era's sends have used */
} Gate;

extern PyType_Spec gate_spec;

/* permit.c: sending and receiving on one key, without the lock. */

extern PyType_Spec permit_spec;

/* module.c */

extern PyTypeObject *RingType, *GateType;

void dealloc_cleared(PyObject *self);

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

#endif
