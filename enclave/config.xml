<!-- For sgx_sign; ./build fills in the words between at signs. -->
<EnclaveConfiguration>
  <ProdID>@PRODUCT@</ProdID>
  <ISVSVN>@SECURITY_VERSION@</ISVSVN>
  <DisableDebug>1</DisableDebug>
  <TCSNum>@THREADS@</TCSNum>
  <!-- A thread gives its slot back after each call. -->
  <TCSPolicy>1</TCSPolicy>
  <!-- Fixed sizes: the enclave behaves the same with and without dynamic memory (EDMM). -->
  <StackMinSize>0x100000</StackMinSize>
  <StackMaxSize>0x100000</StackMaxSize>
  <HeapMinSize>@HEAP@</HeapMinSize>
  <HeapInitSize>@HEAP@</HeapInitSize>
  <HeapMaxSize>@HEAP@</HeapMaxSize>
  <MiscSelect>0</MiscSelect>
  <MiscMask>0xFFFFFFFF</MiscMask>
</EnclaveConfiguration>
