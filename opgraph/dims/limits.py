"""How long a formula may be, and how hard a proof may try. They keep the work for one node bounded.

A formula's weight is about the number of its symbols and operations; its depth is how deeply `//`, `min`, `max` and
`broadcast` nest in it. The sizes of real models have weights under 100 and depths under 10.
"""

# A size or an element past either of these becomes an unknown.
MAX_WEIGHT = 256
MAX_DEPTH = 24
MAX_ELEMENTS_WEIGHT = 4 * MAX_WEIGHT  # of all the elements that one node computes with

# A rule's working, such as the product of a shape, may go further. Past these it raises TooLongError.
MAX_WORKING_WEIGHT = 64 * MAX_WEIGHT
MAX_WORKING_DEPTH = 2 * MAX_DEPTH
MAX_PRODUCT_TERMS = 1024

# Past so many, the arguments of a min or max, and of a broadcast, are not compared in pairs to find the needless ones.
MAX_COMPARED_ARGUMENTS = 16
MAX_COMPARED_IN_BROADCAST = 5

MAX_SEARCHED_WEIGHT = 64  # a heavier goal is tried by intervals alone, and a heavier fact helps no search
MAX_FACTS_IN_A_PROOF = 12
MAX_CASES = 96
MAX_VARIABLES = 40  # monomials past this are left without a meaning, which only weakens the proof
MAX_REPLACEMENT_CHAIN = 8  # of symbols that equalities replace in turn: a by b, b by c, and so on

# Rows of inequalities that one search may make. Each search that runs out halves a graph's allowance, to the least.
MOST_EFFORT = 6000
LEAST_EFFORT = 500
