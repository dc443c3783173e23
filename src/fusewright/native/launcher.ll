; A CPython builtin (METH_FASTCALL) that turns its arguments into 64-bit words and calls an entry.
;
; self is (descriptor, on_misaligned, on_failure, ...). The descriptor is bytes that hold words:
;   entry, argument count n, constant count m, n masks, n remainders, m constants, the context.

declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyBytes_AsString(ptr)
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
declare double @PyFloat_AsDouble(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyErr_Occurred()
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare ptr @PyObject_Type(ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)

define ptr @launch(ptr %self, ptr %arguments, i64 %given) {
start:
  %bytes = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %descriptor = call ptr @PyBytes_AsString(ptr %bytes)
  %float_type = call ptr @PyTuple_GetItem(ptr %self, i64 3)
  %entry = load ptr, ptr %descriptor
  %n.at = getelementptr i64, ptr %descriptor, i64 1
  %n = load i64, ptr %n.at
  %m.at = getelementptr i64, ptr %descriptor, i64 2
  %m = load i64, ptr %m.at
  %masks = getelementptr i64, ptr %descriptor, i64 3
  %remainders = getelementptr i64, ptr %masks, i64 %n
  %constants = getelementptr i64, ptr %remainders, i64 %n
  %context = getelementptr i64, ptr %constants, i64 %m
  %count = add i64 %n, %m
  %words = alloca i64, i64 %count
  %as_expected = icmp eq i64 %given, %n
  br i1 %as_expected, label %next, label %misaligned

next:
  %i = phi i64 [0, %start], [%i.next, %keep]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %word, label %call

word:
  %is_argument = icmp slt i64 %i, %n
  br i1 %is_argument, label %argument, label %constant

constant:
  %j = sub i64 %i, %n
  %constant.at = getelementptr i64, ptr %constants, i64 %j
  %constant.word = load i64, ptr %constant.at
  br label %keep

argument:
  %object.at = getelementptr ptr, ptr %arguments, i64 %i
  %object = load ptr, ptr %object.at
  %type = call ptr @PyObject_Type(ptr %object)
  call void @Py_DecRef(ptr %type)
  %is_float = icmp eq ptr %type, %float_type
  br i1 %is_float, label %float, label %integer

float:
  %double = call double @PyFloat_AsDouble(ptr %object)
  %float.word = bitcast double %double to i64
  br label %keep

integer:
  %integer.word = call i64 @PyLong_AsUnsignedLongLongMask(ptr %object)
  %suspect = icmp eq i64 %integer.word, -1
  br i1 %suspect, label %inspect, label %align

inspect:
  %error = call ptr @PyErr_Occurred()
  %is_error = icmp ne ptr %error, null
  br i1 %is_error, label %raise, label %align

raise:
  ret ptr null

align:
  %mask.at = getelementptr i64, ptr %masks, i64 %i
  %mask = load i64, ptr %mask.at
  %remainder.at = getelementptr i64, ptr %remainders, i64 %i
  %remainder = load i64, ptr %remainder.at
  %low = and i64 %integer.word, %mask
  %aligned = icmp eq i64 %low, %remainder
  br i1 %aligned, label %keep, label %misaligned

keep:
  %value = phi i64 [%constant.word, %constant], [%float.word, %float], [%integer.word, %align]
  %word.at = getelementptr i64, ptr %words, i64 %i
  store i64 %value, ptr %word.at
  %i.next = add i64 %i, 1
  br label %next

misaligned:
  %on_misaligned = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %retried = call ptr @PyObject_Vectorcall(ptr %on_misaligned, ptr %arguments, i64 %given, ptr null)
  ret ptr %retried

call:
  %status = call i32 %entry(ptr %context, ptr %words)
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %done, label %failed

done:
  call void @Py_IncRef(ptr %bytes)  ; Any object will do: callers ignore the result.
  ret ptr %bytes

failed:
  %on_failure = call ptr @PyTuple_GetItem(ptr %self, i64 2)
  %wide = sext i32 %status to i64
  %code = call ptr @PyLong_FromLongLong(i64 %wide)
  %result = call ptr @PyObject_CallOneArg(ptr %on_failure, ptr %code)
  call void @Py_DecRef(ptr %code)
  ret ptr %result
}
