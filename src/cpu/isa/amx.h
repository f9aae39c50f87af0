/* The shape of the AMX kernel, on the hardware and on its model. */
#ifndef FOVEA_CPU_ISA_AMX_H
#define FOVEA_CPU_ISA_AMX_H

#define ARCHITECTURE "amx"
enum { PACK = 2, PANEL_VECTORS = 4, KEY_BLOCK = 256 };

#endif
