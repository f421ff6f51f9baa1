"""Turns the plan that a user wrote into the plan that runs.

`analyse` fixes all that decides the rows. The sharding rules may then make it one worker's plan, and `physical`
makes it fast. Streams only execute the result.
"""
