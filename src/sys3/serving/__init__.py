"""The gateway: an OpenAI-compatible server in front of a trained model or a router, with budgets and a log.

A request passes through these modules, in this order:

    app          authenticates the request
    requests     checks its parameters, and makes one Chat for each choice that it asks for
    routing      predicts each mode's success and tokens, if the gateway serves a router
    gateway      runs each Chat, and writes every step to the store. Start reading here
    episode      decides the next step. Like `ledger`, it does no I/O, so `sys3 replay` runs the same code
    rollouts     builds the rollout that calls the model, which is the `upstream`
    replies      splits the model's text into reasoning, content and tool calls
    endpoints    writes the reply in the endpoint's format

`steps` defines what is logged. `launch` starts the server, and `estimates` serves only think-or-answer.
"""
