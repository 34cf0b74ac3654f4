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

#define MAX_RECEIPTS 256
#define MAX_LAYOUT_BYTES 1024

/* packets.c: the packet of a message that expects no gradient, and has its payload inside. */

typedef struct {
    const char *data;
    Py_ssize_t size;
} Span;

/* The bytes from `at` to `end` of a buffer, in which a position lies at `position & mask`. */
typedef struct {
    unsigned char *bytes;
    uint64_t mask, at, end;
} Window;

typedef struct {
    uint64_t id;
    Py_ssize_t receipt_count;
    uint64_t receipts[MAX_RECEIPTS];
    Span key, layout, payload;
} Outgoing;

typedef struct {
    uint64_t id;
    Py_ssize_t receipt_count;
    uint64_t receipts[MAX_RECEIPTS];
    Py_ssize_t layout_size;
    char layout[MAX_LAYOUT_BYTES];
    Window payload;
} Incoming;

void window_get(Window window, void *to);
void window_put(Window window, const void *from);
uint64_t packet_size(const Outgoing *message);
void packet_write(Window window, const Outgoing *message);
bool packet_read(Window window, Span key, Incoming *message);

/* What a permit moves packets through: a ring (ring.c), or a ZeroMQ connection (line.c). */

typedef struct Channel Channel;

/* Only `spin` lets other threads in, and only `report` runs Python code. */
typedef struct {
    bool (*send)(Channel *, const Outgoing *);
    bool (*peek)(Channel *, Window *packet); /* false unless the next packet is whole */
    void (*consume)(Channel *, Window packet);
    void (*spin)(Channel *, double seconds);
    bool (*report)(Channel *); /* wakes whoever must read what is left; false if that has raised */
} Operations;

struct Channel {
    PyObject_HEAD
    const Operations *does;
    PyObject *owner; /* keeps what lies underneath alive; NULL once the channel is closed */
    unsigned long long taken;
};

int channel_traverse(Channel *channel, visitproc visit, void *arg);
int channel_clear(Channel *channel);
PyObject *channel_close(Channel *channel, PyObject *nothing);

extern PyType_Spec ring_spec, line_spec;
extern const long ring_mapping_bytes;

/* tap.c: a ZeroMQ socket that pyzmq has opened. The declarations are those of libzmq's stable ABI. */

enum { ZMQ_DONTWAIT = 1, ZMQ_SNDMORE = 2, ZMQ_EVENTS = 15, ZMQ_POLLIN = 1 };

typedef struct {
    alignas(void *) unsigned char opaque[64];
} Part;

extern struct Zmq {
    int (*msg_init)(Part *);
    int (*msg_init_size)(Part *, size_t);
    int (*msg_init_data)(Part *, void *, size_t, void (*on_done)(void *data, void *hint), void *hint);
    int (*msg_close)(Part *);
    void *(*msg_data)(Part *);
    size_t (*msg_size)(const Part *);
    int (*msg_more)(const Part *);
    int (*msg_send)(Part *, void *socket, int flags);
    int (*msg_recv)(Part *, void *socket, int flags);
    int (*send)(void *socket, const void *, size_t, int flags);
    int (*getsockopt)(void *socket, int option, void *, size_t *);
} zmq;

typedef struct {
    PyObject_HEAD
    void *socket; /* NULL once the tap is closed */
    int fd;
    PyObject *on_input;
    Part identity, body; /* of the message that is held */
    bool has_identity, has_body;
    bool has_input, has_reported;
    atomic_uint reads; /* tells a spinning thread that another has taken the socket's signal */
} Tap;

extern PyType_Spec tap_spec;

PyObject *load_zmq(PyObject *module, PyObject *path);
bool tap_send(Tap *tap, Span identity, const Span *header, Part *body);
bool tap_peek(Tap *tap, Span identity, Window *packet);
void tap_consume(Tap *tap);
void tap_spin(Tap *tap, double seconds);
bool tap_report(Tap *tap);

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

extern PyTypeObject *RingType, *LineType, *TapType, *GateType;

double now(void);
bool as_span(PyObject *bytes, Span *span);
void dealloc_cleared(PyObject *self);

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

#endif
