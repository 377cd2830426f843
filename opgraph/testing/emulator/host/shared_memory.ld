/* Beside a __shared__ array of a class type, such as __half, g++ keeps a flag that says it has been constructed.
   The flags go before the anchor, so that all from the anchor on is the kernel's own shared memory. */
SECTIONS {
    .tbss.shared : { *(.tbss._ZGV*) *(.tbss.*shared_anchor*) *(.tbss .tbss.*) }
} INSERT AFTER .tdata;
