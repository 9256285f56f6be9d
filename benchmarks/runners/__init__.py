"""One module for each client, with a class `Runner`:

Runner(setup)                      from a `workloads.Setup`
await runner.open()                optional
await runner.store(history)        for `reopened`: every later `prepare` opens this one conversation. It may
                                   return how many of the messages are still sent
state = runner.prepare(history)    a new conversation in the client's own types; not timed
await runner.run(state, on_text)   the whole loop for `PROMPT`, with `on_text` called for every text delta
"""
