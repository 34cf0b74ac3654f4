/* The line of a key's receives, the taking of its messages, and waiting without the lock. */
#include "native.h"

static bool append(PyObject *line, PyObject *item) {
    PyObject *result = PyObject_CallMethodObjArgs(line, name_append, item, NULL);
    Py_XDECREF(result);
    return result;
}

static bool take_out(PyObject *line, PyObject *item) {
    Py_ssize_t index = PySequence_Index(line, item);
    return index >= 0 && PySequence_DelItem(line, index) == 0;
}

/* Borrowed, or NULL. */
static PyObject *first_of(PyObject *line) {
    PyObject *first = PyObject_Size(line) > 0 ? PySequence_GetItem(line, 0) : NULL;
    Py_XDECREF(first);
    return first;
}

static bool post(Inlet *inlet, PyObject *receive) {
    bool is_done = PyObject_Size(inlet->receives) < PyObject_Size(inlet->messages);
    PyObject *number = PyLong_FromLongLong(inlet->used = ++inlet->ledger->number);
    bool has_worked = set(receive, name_number, number) && set(receive, name_box, (PyObject *)inlet) &&
                      set(receive, name_done, is_done ? Py_True : Py_False) && append(inlet->receives, receive) &&
                      set(receive, name_in_line, Py_True);
    Py_XDECREF(number);
    return has_worked;
}

static bool ack(Channel *channel, Message *message) {
    Ledger *ledger = channel->ledger;
    bool is_due = message->is_ack_due && channel->is_open;
    message->is_ack_due = false;
    if (!is_due) {
        return true;
    }
    PyObject *id = PyLong_FromUnsignedLongLong(message->id);
    bool has_worked = id && PyList_Append(channel->acks, id) == 0;
    Py_XDECREF(id);
    if (!has_worked || (PyList_Size(channel->acks) >= MAX_ACKS && !send_acks(channel))) {
        return false;
    }
    return PyDict_SetItem(ledger->owing, (PyObject *)channel, Py_None) == 0;
}

/* `on_owing` is Python code, so it comes when all else is done. */
static bool after_ack(Ledger *ledger, Py_ssize_t owing_before) {
    if (owing_before || !PyDict_Size(ledger->owing)) {
        return true;
    }
    PyObject *result = PyObject_CallFunctionObjArgs(ledger->on_owing, NULL);
    Py_XDECREF(result);
    return result;
}

static bool take(Inlet *inlet, PyObject *receive, Message *message, PyObject *owed) {
    int in_line = truth_of(receive, name_in_line);
    /* The receive hears of it first, so that its caller can put the message back whatever follows. */
    if (in_line < 0 || !set(receive, name_taken, (PyObject *)message) || !set(receive, name_owed, owed) ||
        !set(receive, name_done, Py_True) || !take_out(inlet->messages, (PyObject *)message) ||
        (in_line && (!set(receive, name_in_line, Py_False) || !take_out(inlet->receives, receive))) ||
        (owed != Py_None && PyDict_SetItem(inlet->ledger->owed, owed, Py_None) < 0)) {
        return false;
    }
    inlet->used = ++inlet->ledger->number;
    return (message->peer->is_self || count_arrival((PyObject *)inlet->counts, inlet->used, message)) &&
           ack(message->peer, message);
}

/* Whether the next message is this receive's: it is first in line, or there is no line and it has yet to join one. */
static bool has_turn(Inlet *inlet, PyObject *receive) {
    if (!inlet->is_open || !is_free(inlet->ledger)) {
        return false;
    }
    PyObject *first = first_of(inlet->receives);
    return first ? first == receive : !truth_of(receive, name_done);
}

#define WORTH_SLEEPING ((size_t)256 << 10)
#define PATIENCE_ASLEEP 3e-3 /* for a large payload, which ZeroMQ's threads need the cores for */
#define WAITS_IN_A_SLEEP 16  /* such a wait feels the background thread as much as a tight loop does */

/* Read one frame, or wait a moment for one. False if it is better to take the lock. */
static bool read_more(PyObject *peer, double timeout, double *until) {
    Channel *channel = peer && PyObject_TypeCheck(peer, ChannelType) ? (Channel *)peer : NULL;
    Wire *wire = channel && channel->is_open ? open_wire(channel->wire) : NULL;
    if (!wire || channel->ledger->driven || !are_empty(wire->before_reading)) {
        return false;
    }
    int collects = PyGC_Disable();
    Sighting sighting = read_directly(channel, wire);
    if (collects) {
        PyGC_Enable();
    }
    /* If the next payload is like the last and needs the lock, that had better be taken before it comes. */
    if (sighting != NOTHING || channel->last_size > wire->does->limit) {
        channel->ledger->waits += sighting == WHOLE;
        return sighting == WHOLE;
    }
    bool sleeps = channel->last_size >= WORTH_SLEEPING && timeout > 2 * PATIENCE_ASLEEP;
    double patience = sleeps ? PATIENCE_ASLEEP : Py_MIN(timeout, channel->ledger->patience);
    channel->ledger->waits += sleeps * WAITS_IN_A_SLEEP;
    *until = *until ? *until : now() + patience;
    /* Much may change meanwhile, so the caller looks afresh. */
    unsigned long long received = channel->received;
    bool has_come = patience > 0 && wire->does->spin(wire, *until, sleeps, channel->ledger);
    /* A frame that the background thread got to first was waited for too. Uncounted, it would never step aside. */
    channel->ledger->waits += has_come && (channel->ledger->locked || channel->received != received);
    return has_come;
}

/* Frames for other keys are taken in on the way, but no more than this many. */
enum { MOST_FRAMES = 1024 };

/* peek(receive, timeout) */
FAST(Inlet_peek) {
    Inlet *inlet = (Inlet *)self;
    double timeout = takes(given, 2) ? PyFloat_AsDouble(arguments[1]) : 0, until = 0;
    PyObject *peer = Py_XNewRef(inlet->peer), *first = NULL;
    for (int i = 0; i < MOST_FRAMES && !PyErr_Occurred() && has_turn(inlet, arguments[0]); i++) {
        if ((first = first_of(inlet->messages)) || peer != inlet->peer || !read_more(peer, timeout, &until)) {
            break;
        }
    }
    PyObject *result = PyErr_Occurred() ? NULL : Py_NewRef(first && Py_IS_TYPE(first, MessageType) ? first : Py_None);
    result = peer && PyObject_TypeCheck(peer, ChannelType) ? finished(((Channel *)peer)->wire, result) : result;
    Py_XDECREF(peer);
    return result;
}

/* wait(reply, timeout) */
FAST(Channel_wait) {
    double timeout = takes(given, 2) ? PyFloat_AsDouble(arguments[1]) : 0, until = 0;
    for (int i = 0; i < MOST_FRAMES && !PyErr_Occurred() && !truth_of(arguments[0], name_done); i++) {
        if (!is_free(((Channel *)self)->ledger) || !read_more(self, timeout, &until)) {
            break;
        }
    }
    return finished(((Channel *)self)->wire, as_none(!PyErr_Occurred()));
}

FAST(Inlet_post) {
    return as_none(takes(given, 1) && post((Inlet *)self, arguments[0]));
}

FAST(Inlet_try_post) {
    Inlet *inlet = (Inlet *)self;
    int collects = PyGC_Disable();
    bool has_worked = takes(given, 1) && inlet->is_open && is_free(inlet->ledger) && post(inlet, arguments[0]);
    if (collects) {
        PyGC_Enable();
    }
    return as_bool(has_worked);
}

/* take(receive, message, owed) */
FAST(Inlet_take) {
    Message *message = takes(given, 3) ? as_type(arguments[1], MessageType) : NULL;
    Inlet *inlet = (Inlet *)self;
    Py_ssize_t owing = PyDict_Size(inlet->ledger->owing);
    return as_none(message && take(inlet, arguments[0], message, arguments[2]) && after_ack(inlet->ledger, owing));
}

/* A large message's ack goes at once, because the frame that carries it also returns lent blocks. */
static bool can_ack_wait(Message *message) {
    Channel *peer = message->peer;
    PyObject *bytes = message->payload ? PyObject_GetAttr(message->payload, name_inline) : NULL;
    Py_XDECREF(bytes);
    return (!message->payload || (bytes && bytes != Py_None)) && !peer->is_hurried &&
           PyList_Size(peer->acks) + 1 < MAX_ACKS;
}

/* try_take(receive, message, owed) */
FAST(Inlet_try_take) {
    Inlet *inlet = (Inlet *)self;
    Message *message = takes(given, 3) ? as_type(arguments[1], MessageType) : NULL;
    if (!message || !has_turn(inlet, arguments[0]) || first_of(inlet->messages) != arguments[1] ||
        !can_ack_wait(message)) {
        return as_bool(false);
    }
    if (open_wire(message->peer->wire)) {
        ((Wire *)message->peer->wire)->taken++;
    }
    Py_ssize_t owing = PyDict_Size(inlet->ledger->owing);
    int collects = PyGC_Disable();
    bool has_worked = take(inlet, arguments[0], message, arguments[2]);
    if (collects) {
        PyGC_Enable();
    }
    return as_bool(has_worked && after_ack(inlet->ledger, owing));
}

FAST(Channel_ack) {
    Message *message = takes(given, 1) ? as_type(arguments[0], MessageType) : NULL;
    Channel *channel = (Channel *)self;
    Py_ssize_t owing = PyDict_Size(channel->ledger->owing);
    return as_none(message && ack(channel, message) && after_ack(channel->ledger, owing));
}
