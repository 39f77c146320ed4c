"""Who does what: which cards a job gets, which is the master, and each card's share of the batch.

A plan is made in these steps:

    request         what the user asks for, from the flags
    selection       chooses the cards and the master
    shares          decides each card's shares and micro-batch
    pricing         estimates the time, and looks for faster flags
    plan            holds the result, which json_output writes as JSON
    rebalancer      proposes other shares while the job runs, if the cards' speeds change

They rest on these tools:

    workload        the interface through which a job states its memory needs and its times
    arithmetic      divides whole numbers in proportion, or by a cost
    simulator       computes a step's time for given shares, with all its waiting
    genetic_search  finds the shares for which the simulator gives the shortest step
"""
