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

/* Read one frame, after spinning for it if need be. False if it is better to take the lock. */
static bool read_more(PyObject *peer, double timeout, double *until) {
    Channel *channel = (Channel *)peer;
    if (!peer || !PyObject_TypeCheck(peer, ChannelType) || !channel->is_open || !channel->ring ||
        !Py_IS_TYPE(channel->ring, RingType) || channel->ledger->driven || !ring_is_readable((Ring *)channel->ring)) {
        return false;
    }
    if (ring_is_empty((Ring *)channel->ring)) {
        double patience = Py_MIN(timeout, channel->ledger->patience);
        *until = *until ? *until : now() + patience;
        /* Much may change meanwhile, so the caller looks afresh. */
        return patience > 0 && ring_spin((Ring *)channel->ring, *until);
    }
    int collects = PyGC_Disable();
    int outcome = read_directly(channel);
    if (collects) {
        PyGC_Enable();
    }
    return outcome > 0;
}

/* Frames for other keys are taken in on the way, but no more than this many. */
enum { MOST_FRAMES = 1024 };

/* peek(receive, timeout) */
FAST(Inlet_peek) {
    Inlet *inlet = (Inlet *)self;
    double timeout = takes(given, 2) ? PyFloat_AsDouble(arguments[1]) : 0, until = 0;
    for (int i = 0; i < MOST_FRAMES && !PyErr_Occurred() && has_turn(inlet, arguments[0]); i++) {
        PyObject *first = first_of(inlet->messages);
        if (first) {
            return Py_NewRef(Py_IS_TYPE(first, MessageType) ? first : Py_None);
        }
        if (!read_more(inlet->peer, timeout, &until)) {
            break;
        }
    }
    return as_none(!PyErr_Occurred());
}

/* wait(reply, timeout) */
FAST(Channel_wait) {
    double timeout = takes(given, 2) ? PyFloat_AsDouble(arguments[1]) : 0, until = 0;
    for (int i = 0; i < MOST_FRAMES && !PyErr_Occurred() && !truth_of(arguments[0], name_done); i++) {
        if (!is_free(((Channel *)self)->ledger) || !read_more(self, timeout, &until)) {
            break;
        }
    }
    return as_none(!PyErr_Occurred());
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
    PyObject *bytes = message->ring ? NULL : PyObject_GetAttr(message->payload, name_inline);
    Py_XDECREF(bytes);
    return (message->ring || (bytes && bytes != Py_None)) && !peer->is_hurried &&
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
    if (message->peer->ring && Py_IS_TYPE(message->peer->ring, RingType)) {
        ((Ring *)message->peer->ring)->taken++;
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
