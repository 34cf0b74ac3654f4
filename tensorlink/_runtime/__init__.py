"""One running member. It joins the protocol to the loop, the links and the server, and touches no tensor."""
